"""Attention with an online softmax: a block takes one tile of one head's queries past the keys."""

import math

import cuda.tile as ct
from torch import Tensor

from .common import OCCUPANCY, WORKER_WARPS, ZERO, launch, power_of_two_from

BLOCK_M, BLOCK_N = 64, 128
LOG2_E = math.log2(math.e)
LOWEST = -1e30  # finite, so that a tile of hidden keys gives no NaN


def _load_tile(heads: ct.Array, sample: int, tile: int, head: int, count: int, head_dim: int) -> ct.Tile:
    loaded = ct.load(heads, (sample, tile, head, 0), (1, count, 1, head_dim), padding_mode=ZERO)
    return ct.reshape(loaded, (count, head_dim))


@ct.kernel(num_worker_warps=WORKER_WARPS, occupancy=OCCUPANCY)
def _kernel(
    q: ct.Array,
    k: ct.Array,
    v: ct.Array,
    bias: ct.Array,
    out: ct.Array,
    scale: float,
    head_dim: ct.Constant[int],
    is_causal: ct.Constant[bool],
    has_bias: ct.Constant[bool],
) -> None:
    tile = ct.num_blocks(0) - 1 - ct.bid(0)  # the longest causal tiles go first
    head, sample, keys = ct.bid(1), ct.bid(2), k.shape[1]
    kv_head = head // (q.shape[2] // k.shape[2])
    queries = _load_tile(q, sample, tile, head, BLOCK_M, head_dim)

    # How many keys all of the tile's queries see, how many any does, and how many each does.
    fewest, most = keys, keys
    seen = ct.full((BLOCK_M, 1), keys, ct.int32)
    if is_causal:
        fewest = tile * BLOCK_M + keys - q.shape[1] + 1
        most = min(fewest + BLOCK_M - 1, keys)
        seen = fewest + ct.reshape(ct.arange(BLOCK_M, dtype=ct.int32), (BLOCK_M, 1))

    row_max = ct.full((BLOCK_M, 1), LOWEST, ct.float32)
    row_sum = ct.zeros((BLOCK_M, 1), ct.float32)
    acc = ct.zeros((BLOCK_M, head_dim), ct.float32)
    for step in range(ct.cdiv(most, BLOCK_N)):
        k_t = ct.transpose(_load_tile(k, sample, step, kv_head, BLOCK_N, head_dim), 0, 1)
        scores = ct.mma(queries, k_t, ct.zeros((BLOCK_M, BLOCK_N), ct.float32)) * (scale * LOG2_E)
        if has_bias:
            scores += (
                ct.astype(ct.load(bias, (sample, step), (1, BLOCK_N), padding_mode=ZERO), ct.float32) * LOG2_E
            )
        if (step + 1) * BLOCK_N > fewest:
            scores = ct.where(step * BLOCK_N + ct.arange(BLOCK_N, dtype=ct.int32) < seen, scores, -math.inf)

        new_max = ct.maximum(row_max, ct.max(scores, 1, keepdims=True))
        weights = ct.exp2(scores - new_max, flush_to_zero=True)
        decay = ct.exp2(row_max - new_max, flush_to_zero=True)
        row_max, row_sum = new_max, row_sum * decay + ct.sum(weights, 1, keepdims=True)
        acc = ct.mma(
            ct.astype(weights, v.dtype), _load_tile(v, sample, step, kv_head, BLOCK_N, head_dim), acc * decay
        )

    result = ct.astype(acc * (1 / row_sum), out.dtype)
    ct.store(out, (sample, tile, head, 0), ct.reshape(result, (1, BLOCK_M, 1, head_dim)))


def attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, *, causal: bool) -> Tensor:
    """For `[B, S, H, D]` tensors and a bias of `[B, 1, 1, keys]`. Every query must see a key."""
    batch, queries, heads, head_dim = q.shape
    out = q.new_empty(q.shape)
    key_bias = k[:, 0, 0] if bias is None else bias[:, 0, 0]  # unread, or the real one
    options = (head_dim**-0.5, power_of_two_from(head_dim), causal, bias is not None)
    launch(_kernel, (ct.cdiv(queries, BLOCK_M), heads, batch), q, k, v, key_bias, out, *options)
    return out
