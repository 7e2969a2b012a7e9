"""LTX-Video's transformer, as in diffusers."""

from ..diffusers_layers import LAYERS
from ..family import Family
from .attention import SOURCE, Attention
from .rotary import RotaryTables
from .transformer import Block, Transformer

FAMILY = Family(
    own={
        f"{SOURCE}.LTXVideoTransformer3DModel": Transformer,
        f"{SOURCE}.LTXVideoTransformerBlock": Block,
        f"{SOURCE}.LTXAttention": Attention,
        f"{SOURCE}.LTXVideoRotaryPosEmbed": RotaryTables,
    },
    borrowed=LAYERS,
)
