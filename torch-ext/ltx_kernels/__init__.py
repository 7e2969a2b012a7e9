"""CUDA kernels for LTX-Video and Llama. Start with `patch(pipe)`."""

from . import layers
from .integrations import patch, unpatch

# transformers looks these two up by name; they are not for calling.
from .integrations.transformers_attention import flash_attn_forward, supports_flash_attn  # noqa: F401
from .ops.activations import geglu, gelu, swiglu
from .ops.attention import attention
from .ops.linear import linear
from .ops.norms import adaln, add_rmsnorm, layernorm, rmsnorm
from .ops.qr import geqrf, qr
from .ops.rotary import rope, rope_3d
from .probing.running import selftest

__all__ = [
    "adaln",
    "add_rmsnorm",
    "attention",
    "geglu",
    "gelu",
    "geqrf",
    "layernorm",
    "layers",
    "linear",
    "patch",
    "qr",
    "rmsnorm",
    "rope",
    "rope_3d",
    "selftest",
    "swiglu",
    "unpatch",
]
