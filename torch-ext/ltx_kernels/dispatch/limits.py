"""The kernels' limits, which the C++ headers state."""

from torch import Tensor

_limit = {
    "attention.max_head_dim": 256,
    "gemm.max_gemv_m": 16,
    "decode.head_dim_multiple": 16,
    "decode.max_k": 16384,
    "rowwise.max_quantized_width": 32768,
    "rowwise.max_stacked_matrices": 8,
    "rowwise.max_backward_row_bytes": 16384,
    "rowwise.max_backward_elements": 2**32,
    "conv.channel_multiple": 8,
    "conv.max_channels": 2048,
    "conv.max_taps": 27,
    "vector_bytes": 16,
}.__getitem__

VECTOR_BYTES: int = _limit("vector_bytes")
MAX_HEAD_DIM: int = _limit("attention.max_head_dim")
MAX_GEMV_M: int = _limit("gemm.max_gemv_m")
MAX_DECODE_K: int = _limit("decode.max_k")
DECODE_HEAD_DIM_MULTIPLE: int = _limit("decode.head_dim_multiple")
MAX_QUANTIZED_WIDTH: int = _limit("rowwise.max_quantized_width")
MAX_STACKED_MATRICES: int = _limit("rowwise.max_stacked_matrices")
MAX_BACKWARD_ROW_BYTES: int = _limit("rowwise.max_backward_row_bytes")
MAX_BACKWARD_ELEMENTS: int = _limit("rowwise.max_backward_elements")
CHANNEL_MULTIPLE: int = _limit("conv.channel_multiple")
MAX_CHANNELS: int = _limit("conv.max_channels")
MAX_TAPS: int = _limit("conv.max_taps")


def has_whole_vectors(x: Tensor, parts: int = 1) -> bool:
    """Whether the backward kernels can read each of a row's equal `parts` in vectors."""
    is_countable = x.dim() > 0 and 0 < x.numel() <= MAX_BACKWARD_ELEMENTS
    return is_countable and x.shape[-1] * x.element_size() % (parts * VECTOR_BYTES) == 0
