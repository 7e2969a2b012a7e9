"""CUDA kernels for LTX-Video and Llama. Start with `patch(pipe)`."""

from . import layers
from .api import patch, unpatch

# transformers looks these two up by name; they are not for calling.
from .attn_implementation import flash_attn_forward, supports_flash_attn  # noqa: F401
from .diagnostics.running import selftest
from .ops.activations import geglu, gelu, swiglu
from .ops.attention import attention
from .ops.gemm import linear
from .ops.norms import adaln, add_rmsnorm, layernorm, rmsnorm
from .ops.qr import geqrf, qr
from .ops.rope import rope, rope_3d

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
