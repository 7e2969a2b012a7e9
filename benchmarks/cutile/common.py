"""What the three kernels share."""

from typing import Any

import cuda.tile as ct
import torch

ZERO = ct.PaddingMode.ZERO
# On Hopper two small blocks on an SM, which hide each other's epilogue or softmax, beat one large one.
WORKER_WARPS = ct.ByTarget(sm_90=4, default=None)
OCCUPANCY = ct.ByTarget(sm_90=2, default=None)


def power_of_two_from(size: int) -> int:
    """A tile's sides are powers of two; loads pad the rest, and stores drop it."""
    return 1 << (size - 1).bit_length()


def launch(kernel: Any, grid: tuple[int, ...], *arguments: object) -> None:
    ct.launch(torch.cuda.current_stream(), grid, kernel, arguments)
