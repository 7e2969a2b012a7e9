"""LTX-Video's transformer, as in diffusers."""

from ..family import Family
from ..norms import DiffusersRMSNorm, TorchLayerNorm, TorchRMSNorm
from .attention import SOURCE, Attention
from .feed_forward import FeedForward, ProjectAndGelu
from .rotary import RotaryTables
from .transformer import Block, Transformer

FAMILY = Family(
    own={
        f"{SOURCE}.LTXVideoTransformer3DModel": Transformer,
        f"{SOURCE}.LTXVideoTransformerBlock": Block,
        f"{SOURCE}.LTXAttention": Attention,
        f"{SOURCE}.LTXVideoRotaryPosEmbed": RotaryTables,
    },
    borrowed={
        "diffusers.models.attention.FeedForward": FeedForward,
        "diffusers.models.activations.GELU": ProjectAndGelu,
        "diffusers.models.normalization.RMSNorm": DiffusersRMSNorm,
        "torch.nn.modules.normalization.RMSNorm": TorchRMSNorm,
        "torch.nn.modules.normalization.LayerNorm": TorchLayerNorm,
    },
)
