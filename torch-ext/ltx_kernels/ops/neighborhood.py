"""Neighbourhood attention over a (t, h, w) grid of tokens."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..dispatch.limits import MAX_BOX_WIDTH, NEIGHBORHOOD_HEAD_DIM
from . import checks
from .attention import SDPA
from .registration import op


def supports(head_dim: int, grid: Sequence[int], box: Sequence[int]) -> bool:
    fits = len(grid) == len(box) == 3 and all(0 < own <= size for own, size in zip(box, grid))
    return fits and head_dim == NEIGHBORHOOD_HEAD_DIM and box[2] <= MAX_BOX_WIDTH


def _windows(size: int, box: int, device: torch.device) -> Tensor:
    """`[size, box]`: what each place sees along one axis."""
    starts = (torch.arange(size, device=device) - box // 2).clamp(0, size - box)
    return starts[:, None] + torch.arange(box, device=device)


@op(path="attention")
def neighborhood_attention(
    q: Tensor, k: Tensor, v: Tensor, grid: Sequence[int], box: Sequence[int], scale: float, arch: int
) -> Tensor:
    """Of `[B, S, H, D]` tensors. A query sees a box that is centred on it, and shifted inward at the borders.

    This goes a frame at a time, and masks only along w.
    """
    checks.require(q.dim() == 4 and q.shape[3] == NEIGHBORHOOD_HEAD_DIM, "q", "be [B, S, H, 64]")
    checks.twin("k", k, q)
    checks.twin("v", v, q)
    checks.require(
        supports(q.shape[3], grid, box), "box", f"fit the grid, and be at most {MAX_BOX_WIDTH} wide"
    )
    checks.require(math.prod(grid) == q.shape[1], "grid", "have the tokens of q")
    checks.require(scale > 0, "scale", "be positive")
    frames, rows, columns = [_windows(size, own, q.device) for size, own in zip(grid, box)]
    mask = q.new_zeros(grid[2], grid[2], dtype=torch.bool).scatter(1, columns, True).tile(box[0] * box[1])
    queries, keys, values = [each.float().unflatten(1, tuple(grid)) for each in (q, k, v)]

    def seen(x: Tensor, frame: int) -> Tensor:
        return x[:, frames[frame][:, None], rows[:, None]].flatten(2, 4).flatten(0, 1).transpose(1, 2)

    with torch.autocast(q.device.type, enabled=False):
        outs = [
            SDPA(own.flatten(0, 1).transpose(1, 2), seen(keys, t), seen(values, t), mask, scale=scale)
            for t, own in enumerate(queries.unbind(1))
        ]
    out = torch.stack([each.transpose(1, 2).unflatten(0, (len(q), grid[1])) for each in outs], dim=1)
    return out.flatten(1, 3).to(q.dtype)
