"""Rotary embeddings of `[B, S, H, D]` tensors. Tables may have any supported dtype."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from . import checks, unchecked


def _check_heads(x: Tensor) -> None:
    checks.floating("x", x)
    if x.dim() != 4 or x.shape[-1] % 2:
        raise ValueError(f"x must be [B, S, H, D] with an even D, got shape {tuple(x.shape)}")


def _three_sizes(name: str, values: Sequence[int]) -> list[int]:
    is_triple = isinstance(values, (tuple, list)) and len(values) == 3
    if not is_triple or not all(checks.is_integer(value) and 0 <= value < 2**63 for value in values):
        raise ValueError(f"{name} must be three integers, from 0 to 2^63, got {values!r}")
    return [checks.integer(value) for value in values]


def rope(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """Turns element i with element i + D/2, or adjacent pairs if `interleaved`.

    cos and sin are 4-D, end in D and broadcast to x.
    """
    _check_heads(x)
    for name, table in (("cos", cos), ("sin", sin)):
        checks.beside(name, table, x)
        if table.dim() != 4 or table.shape[-1] != x.shape[-1]:
            raise ValueError(f"{name} must be 4-D and end in {x.shape[-1]}, got shape {tuple(table.shape)}")
        checks.broadcasts(name, table, x.shape)
    return unchecked.rope(x, cos, sin, checks.flag("interleaved", interleaved))


def rope_3d(
    x: Tensor, grid: Sequence[int], *, axis_dims: Sequence[int] | None = None, theta: float = 10000.0
) -> Tensor:
    """Rotary embedding over the row-major `grid` (t, h, w), with no tables.

    `axis_dims` are three even widths that sum to D; by default h and w get `2 * (D // 6)` and t the
    rest. Adjacent pair i of an axis of width d turns by `position * theta ** (-2 * i / d)`.
    """
    _check_heads(x)
    frames, height, width = _three_sizes("grid", grid)
    if frames * height * width != x.shape[1]:
        raise ValueError(f"grid {tuple(grid)} does not match the {x.shape[1]} tokens of x")
    size = x.shape[-1]
    spatial = 2 * (size // 6)
    dims = (
        [size - 2 * spatial, spatial, spatial] if axis_dims is None else _three_sizes("axis_dims", axis_dims)
    )
    if sum(dims) != size or any(dim % 2 for dim in dims):
        raise ValueError(f"axis_dims must be even and sum to {size}, got {tuple(dims)}")
    theta = checks.number("theta", theta)
    if not theta > 0:
        raise ValueError(f"theta must be positive, got {theta}")
    return unchecked.rope_3d(x, height, width, dims, theta)
