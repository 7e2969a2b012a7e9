"""The kernels' limits, which the C++ headers state."""

from torch import Tensor

from .._ops import ops

VECTOR_BYTES: int = ops.limit("vector_bytes")
ROTATION_BLOCK: int = ops.limit("rotation_block")
HIDDEN_GAP: int = ops.limit("attention.hidden_gap")
INT8_BLOCK_N: int = ops.limit("attention.int8_block_n")
MAX_HEAD_DIM: int = ops.limit("attention.max_head_dim")
MAX_BOX_WIDTH: int = ops.limit("attention.max_box_width")
NEIGHBORHOOD_HEAD_DIM: int = ops.limit("attention.neighborhood_head_dim")
MAX_DECODE_BATCH: int = ops.limit("decode.max_batch")
MAX_GEMV_M: int = ops.limit("gemm.max_gemv_m")
MAX_PROJECTIONS: int = ops.limit("gemm.max_projections")
MAX_DECODE_K: int = ops.limit("decode.max_k")
DECODE_HEAD_DIM_MULTIPLE: int = ops.limit("decode.head_dim_multiple")
MAX_PIECE_ELEMENTS: int = ops.limit("rowwise.max_piece_elements")
MAX_QUANTIZED_WIDTH: int = ops.limit("rowwise.max_quantized_width")
MAX_STACKED_MATRICES: int = ops.limit("rowwise.max_stacked_matrices")
MAX_WIDE_ROPE_WIDTH: int = ops.limit("rowwise.max_wide_rope_width")
MAX_ROPE_AXES: int = ops.limit("rowwise.max_rope_axes")
MAX_SINUSOIDS: int = ops.limit("rowwise.max_sinusoids")
MAX_TABLE_ROWS: int = ops.limit("rowwise.max_table_rows")
MAX_BACKWARD_ROW_BYTES: int = ops.limit("rowwise.max_backward_row_bytes")
MAX_BACKWARD_ELEMENTS: int = ops.limit("rowwise.max_backward_elements")
CHANNEL_MULTIPLE: int = ops.limit("conv.channel_multiple")
MAX_CHANNELS: int = ops.limit("conv.max_channels")
MAX_TAPS: int = ops.limit("conv.max_taps")


def has_whole_vectors(x: Tensor, parts: int = 1) -> bool:
    """Whether the backward kernels can read each of a row's equal `parts` in vectors."""
    is_countable = x.dim() > 0 and 0 < x.numel() <= MAX_BACKWARD_ELEMENTS
    return is_countable and x.shape[-1] * x.element_size() % (parts * VECTOR_BYTES) == 0
