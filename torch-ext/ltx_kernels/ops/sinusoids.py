"""The tables of positions and timesteps that a step begins with, in fp32."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from ..dispatch.limits import MAX_ROPE_AXES, MAX_SINUSOIDS, MAX_TABLE_ROWS
from . import checks
from .registration import inference_op


def _rows(coords: Tensor, grid: list[int]) -> tuple[int, int]:
    return (1, math.prod(grid)) if grid else (coords.shape[0], coords.shape[2])


def supports_tables(coords: Tensor, grid: list[int], axes: int, width: int) -> bool:
    if grid:
        fits = len(grid) == axes and min(grid) > 0
    else:
        fits = (
            coords.dtype == torch.float32
            and coords.shape[1::2] in ((axes, 1), (axes, 2))
            and coords.dim() == 4
        )
    return (
        fits
        and 0 < math.prod(_rows(coords, grid)) <= MAX_TABLE_ROWS
        and 0 < axes <= MAX_ROPE_AXES
        and 2 * axes <= width <= MAX_SINUSOIDS
    )


def _like_tables(
    coords: Tensor, grid: list[int], scales: list[float], extents: list[float], width: int, *_: object
) -> tuple[Tensor, Tensor]:
    cos = coords.new_empty((*_rows(coords, grid), width), dtype=torch.float32)
    return cos, torch.empty_like(cos)


@inference_op(_like_tables)
def rope_tables(
    coords: Tensor,
    grid: list[int],
    scales: list[float],
    extents: list[float],
    width: int,
    theta: float,
    in_fp64: bool,
) -> tuple[Tensor, Tensor]:
    """LTX's cosines and sines, `[B, S, width]`: after some zero angles, the axes take turns.

    `coords` are `[B, axes, S, 1 or 2]`, points or intervals. With a `grid`, one sample has its cells instead.
    """
    axes, device = len(extents), coords.device
    fits = supports_tables(coords, grid, axes, width) and len(scales) == axes
    checks.require(fits, "coords", "be float32 [B, axes, S, 1 or 2], unless there is a grid")
    if grid:
        cells = torch.meshgrid([torch.arange(each, device=device) for each in grid], indexing="ij")
        coords = torch.stack(cells).float().view(1, axes, -1, 1)
    middles = coords.mean(3).unbind(1)
    positions = torch.stack(
        [each * scale / extent for each, scale, extent in zip(middles, scales, extents)], 2
    )
    dtype = torch.float64 if in_fp64 else torch.float32
    frequencies = theta ** torch.linspace(0, 1, width // axes, dtype=dtype, device=device) * (math.pi / 2)
    angles = ((2 * positions - 1)[:, :, None] * frequencies.float()[:, None]).flatten(2)
    padding = (width % axes, 0)
    return functional.pad(angles.cos(), padding, value=1), functional.pad(angles.sin(), padding)


def supports_timesteps(timesteps: Tensor, frequencies: int) -> bool:
    return timesteps.dim() == 1 and len(timesteps) <= MAX_TABLE_ROWS and 0 < frequencies <= MAX_SINUSOIDS


@inference_op(
    lambda times, frequencies, *_: times.new_empty((len(times), 2 * frequencies), dtype=torch.float32)
)
def timestep_embedding(
    timesteps: Tensor, frequencies: int, period: float, span: float, scale: float, cos_first: bool
) -> Tensor:
    """The sines and the cosines of `scale * timestep / period^(i / span)`."""
    fits = supports_timesteps(timesteps, frequencies) and timesteps.is_contiguous()
    checks.require(fits and timesteps.dtype in checks.DTYPES, "timesteps", "be a contiguous vector of floats")
    indices = torch.arange(frequencies, dtype=torch.float32, device=timesteps.device)
    angles = timesteps.float()[:, None] * (indices * -math.log(period) / span).exp() * scale
    return torch.cat([angles.cos(), angles.sin()][:: 1 if cos_first else -1], dim=1)
