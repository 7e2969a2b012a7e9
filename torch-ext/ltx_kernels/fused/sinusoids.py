"""RoPE tables and timestep embeddings in one launch each. None where the stock code has to run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops import sinusoids
from ..patching.guards import is_plain_tensor, needs_gradients


def _takes(x: Any, *numbers: object) -> bool:
    """torch.compile fuses the stock code itself."""
    return (
        not torch.compiler.is_compiling()
        and is_plain_tensor(x)
        and all(isinstance(each, (int, float)) for each in numbers)
    )


def tables_of_grid(
    beside: Tensor, grid: list[Any], scales: Sequence[Any], extents: Sequence[Any], width: int, theta: float
) -> tuple[Tensor, Tensor] | None:
    """`[1, cells, width]` on the device of `beside`, with one value for each pair."""
    if not _takes(beside, *scales, *extents, theta) or any(type(each) is not int for each in grid):
        return None
    if len(scales) != len(grid) or not sinusoids.supports_tables(beside, grid, len(extents), width):
        return None
    return sinusoids.rope_tables(beside.detach(), grid, scales, extents, width, theta, False)


def tables_of_coords(
    coords: Any, extents: Sequence[Any], width: int, theta: float, in_fp64: bool = False
) -> tuple[Tensor, Tensor] | None:
    """`[B, S, width]` from `[B, axes, S]` points, or from intervals with their two ends last."""
    if not _takes(coords, *extents, theta) or needs_gradients(coords) or coords.shape[3:] not in ((), (2,)):
        return None
    coords = coords[..., None] if coords.dim() == 3 else coords
    if not sinusoids.supports_tables(coords, [], len(extents), width):
        return None
    return sinusoids.rope_tables(coords, [], [1] * len(extents), extents, width, theta, in_fp64)


def timestep_embedding(
    timesteps: Any, width: int, period: float, shift: float, scale: float, cos_first: bool
) -> Tensor | None:
    if type(timesteps) is Tensor and timesteps.dtype == torch.int64:
        timesteps = timesteps.float()
    half, is_odd = divmod(width, 2)
    if is_odd or not _takes(timesteps, shift, scale) or needs_gradients(timesteps):
        return None
    if not sinusoids.supports_timesteps(timesteps, half):
        return None
    return sinusoids.timestep_embedding(timesteps.contiguous(), half, period, half - shift, scale, cos_first)
