"""`x @ weight.T + bias`, with tanh-GELU, or with a gate for each sample and a residual."""

import math

import cuda.tile as ct
from torch import Tensor

from .common import OCCUPANCY, WORKER_WARPS, ZERO, launch

TILE_M, TILE_N, TILE_K = 128, 128, 64
BAND = 8  # blocks that run together cover this many tiles along M, and so share their operands in L2
GELU_SCALE = math.sqrt(2 / math.pi)


def _load_row(row: ct.Array, index: tuple[int, int]) -> ct.Tile:
    return ct.astype(ct.load(row, index, (1, TILE_N), padding_mode=ZERO), ct.float32)


@ct.kernel(num_ctas=ct.ByTarget(sm_100=2, default=1), num_worker_warps=WORKER_WARPS, occupancy=OCCUPANCY)
def _kernel(
    x: ct.Array,
    weight: ct.Array,
    bias: ct.Array,
    gate: ct.Array,
    residual: ct.Array,
    out: ct.Array,
    has_gelu: ct.Constant[bool],
    is_gated: ct.Constant[bool],
) -> None:
    sample, band_blocks = ct.bid(1), BAND * ct.cdiv(weight.shape[0], TILE_N)
    first_row, in_band = ct.bid(0) // band_blocks * BAND, ct.bid(0) % band_blocks
    band_rows = min(BAND, ct.cdiv(x.shape[1], TILE_M) - first_row)
    row, column = first_row + in_band % band_rows, in_band // band_rows

    acc = ct.zeros((TILE_M, TILE_N), ct.float32)
    for step in range(ct.cdiv(x.shape[2], TILE_K)):
        inputs = ct.load(x, (sample, row, step), (1, TILE_M, TILE_K), padding_mode=ZERO)
        weights = ct.load(weight, (column, step), (TILE_N, TILE_K), padding_mode=ZERO)
        acc = ct.mma(ct.reshape(inputs, (TILE_M, TILE_K)), ct.transpose(weights, 0, 1), acc)

    place = (sample, row, column)
    values = ct.reshape(acc + _load_row(bias, (0, column)), (1, TILE_M, TILE_N))
    if has_gelu:
        values = 0.5 * values * (1 + ct.tanh(GELU_SCALE * values * (1 + 0.044715 * values * values)))
    if is_gated:
        before = ct.load(residual, place, (1, TILE_M, TILE_N), padding_mode=ZERO)
        values = ct.astype(before, ct.float32) + _load_row(gate, (sample, column)) * values
    ct.store(out, place, ct.astype(values, out.dtype))


def linear(
    x: Tensor, weight: Tensor, bias: Tensor, gate: Tensor | None, residual: Tensor | None, *, gelu: bool
) -> Tensor:
    """x is `[B, S, K]`. A gate is `[B, 1, N]`, and comes with a residual."""
    samples, seqlen, _ = x.shape
    out = x.new_empty(samples, seqlen, len(weight))
    grid = (ct.cdiv(seqlen, TILE_M) * ct.cdiv(len(weight), TILE_N), samples)
    extras = (bias[None], x) if gate is None else (gate[:, 0], residual)  # unread, or the real ones
    launch(_kernel, grid, x, weight, bias[None], *extras, out, gelu, gate is not None)
    return out
