"""Attention within boxes of a (t, h, w) grid, and the RoPE of such a grid."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..ops import neighborhood
from ..patching.guards import autocast_dtype, is_plain_tensor
from .qk_norm_rope import Rope


def covers_boxes(x: Tensor, head_dim: int, grid: Sequence[int], box: Sequence[int]) -> bool:
    return is_plain_tensor(x) and neighborhood.supports(head_dim, grid, box)


def rope_of_grid(grid: Sequence[int], frequencies: Sequence[Tensor]) -> Rope:
    """Each axis turns its own pairs, by its position times their frequencies."""
    parts = []
    for axis, (size, own) in enumerate(zip(grid, frequencies)):
        angles = torch.outer(torch.arange(size, dtype=torch.float32, device=own.device), own)
        sizes = [size if each == axis else 1 for each in range(3)]
        parts.append(torch.stack([angles.cos(), angles.sin()]).view(2, *sizes, -1).expand(2, *grid, -1))
    cos, sin = torch.cat(parts, dim=-1).view(2, 1, math.prod(grid), 1, -1)
    return Rope(cos, sin, 2 * cos.shape[-1], interleaved=True)


def attention_in_boxes(
    heads: Sequence[Tensor], grid: Sequence[int], box: Sequence[int], scale: float
) -> Tensor:
    """From `[B, S, H, D]` q, k and v to `[B, t, h, w, H * D]`."""
    dtype = autocast_dtype(heads[2]) or heads[2].dtype
    query, key, values = [each.to(dtype) for each in heads]
    out = neighborhood.neighborhood_attention(query, key, values, list(grid), list(box), scale)
    return out.view(len(out), *grid, out.shape[2] * out.shape[3])
