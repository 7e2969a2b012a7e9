"""`x @ weight.T + bias`, with tanh-GELU, or with a gate for each sample and a residual."""

import math

import cuda.tile as ct
from torch import Tensor

from .common import OCCUPANCY, WORKER_WARPS, ZERO, launch

TOKENS, FEATURES, DEPTH = 128, 128, 64
BAND = 8  # blocks that run together cover this many tiles of tokens, and so share their operands in L2
GELU_SCALE = math.sqrt(2 / math.pi)


def _features(row: ct.Array, index: tuple[int, int]) -> ct.Tile:
    return ct.astype(ct.load(row, index, (1, FEATURES), padding_mode=ZERO), ct.float32)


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
    sample, band_blocks = ct.bid(1), BAND * ct.cdiv(weight.shape[0], FEATURES)
    first_row, in_band = ct.bid(0) // band_blocks * BAND, ct.bid(0) % band_blocks
    band_rows = min(BAND, ct.cdiv(x.shape[1], TOKENS) - first_row)
    row, column = first_row + in_band % band_rows, in_band // band_rows

    sums = ct.zeros((TOKENS, FEATURES), ct.float32)
    for step in range(ct.cdiv(x.shape[2], DEPTH)):
        inputs = ct.load(x, (sample, row, step), (1, TOKENS, DEPTH), padding_mode=ZERO)
        weights = ct.load(weight, (column, step), (FEATURES, DEPTH), padding_mode=ZERO)
        sums = ct.mma(ct.reshape(inputs, (TOKENS, DEPTH)), ct.transpose(weights, 0, 1), sums)

    place = (sample, row, column)
    values = ct.reshape(sums + _features(bias, (0, column)), (1, TOKENS, FEATURES))
    if has_gelu:
        values = 0.5 * values * (1 + ct.tanh(GELU_SCALE * values * (1 + 0.044715 * values * values)))
    if is_gated:
        before = ct.load(residual, place, (1, TOKENS, FEATURES), padding_mode=ZERO)
        values = ct.astype(before, ct.float32) + _features(gate, (sample, column)) * values
    ct.store(out, place, ct.astype(values, out.dtype))


def linear(
    x: Tensor, weight: Tensor, bias: Tensor, gate: Tensor | None, residual: Tensor | None, *, gelu: bool
) -> Tensor:
    """x is `[B, S, K]`. A gate is `[B, 1, N]`, and comes with a residual."""
    samples, tokens, _ = x.shape
    out = x.new_empty(samples, tokens, len(weight))
    grid = (ct.cdiv(tokens, TOKENS) * ct.cdiv(len(weight), FEATURES), samples)
    extras = (bias[None], x) if gate is None else (gate[:, 0], residual)  # unread, or the real ones
    launch(_kernel, grid, x, weight, bias[None], *extras, out, gelu, gate is not None)
    return out
