"""Attention with an online softmax: a block takes one tile of one head's queries past the keys."""

import math

import cuda.tile as ct
from torch import Tensor

from .common import OCCUPANCY, WORKER_WARPS, ZERO, launch, power_of_two_from

QUERIES, KEYS = 64, 128
LOG2_E = math.log2(math.e)
LOWEST = -1e30  # finite, so that a tile of hidden keys gives no NaN


def _tokens(heads: ct.Array, sample: int, tile: int, head: int, count: int, size: int) -> ct.Tile:
    loaded = ct.load(heads, (sample, tile, head, 0), (1, count, 1, size), padding_mode=ZERO)
    return ct.reshape(loaded, (count, size))


@ct.kernel(num_worker_warps=WORKER_WARPS, occupancy=OCCUPANCY)
def _kernel(
    q: ct.Array,
    k: ct.Array,
    v: ct.Array,
    bias: ct.Array,
    out: ct.Array,
    scale: float,
    size: ct.Constant[int],
    is_causal: ct.Constant[bool],
    has_bias: ct.Constant[bool],
) -> None:
    tile = ct.num_blocks(0) - 1 - ct.bid(0)  # the longest causal tiles go first
    head, sample, keys = ct.bid(1), ct.bid(2), k.shape[1]
    kv_head = head // (q.shape[2] // k.shape[2])
    queries = _tokens(q, sample, tile, head, QUERIES, size)

    # How many keys all of the tile's queries see, how many any does, and how many each does.
    fewest, most = keys, keys
    seen = ct.full((QUERIES, 1), keys, ct.int32)
    if is_causal:
        fewest = tile * QUERIES + keys - q.shape[1] + 1
        most = min(fewest + QUERIES - 1, keys)
        seen = fewest + ct.reshape(ct.arange(QUERIES, dtype=ct.int32), (QUERIES, 1))

    top = ct.full((QUERIES, 1), LOWEST, ct.float32)
    total = ct.zeros((QUERIES, 1), ct.float32)
    sums = ct.zeros((QUERIES, size), ct.float32)
    for step in range(ct.cdiv(most, KEYS)):
        turned = ct.transpose(_tokens(k, sample, step, kv_head, KEYS, size), 0, 1)
        scores = ct.mma(queries, turned, ct.zeros((QUERIES, KEYS), ct.float32)) * (scale * LOG2_E)
        if has_bias:
            scores += (
                ct.astype(ct.load(bias, (sample, step), (1, KEYS), padding_mode=ZERO), ct.float32) * LOG2_E
            )
        if (step + 1) * KEYS > fewest:
            scores = ct.where(step * KEYS + ct.arange(KEYS, dtype=ct.int32) < seen, scores, -math.inf)

        new_top = ct.maximum(top, ct.max(scores, 1, keepdims=True))
        weights = ct.exp2(scores - new_top, flush_to_zero=True)
        decay = ct.exp2(top - new_top, flush_to_zero=True)
        top, total = new_top, total * decay + ct.sum(weights, 1, keepdims=True)
        sums = ct.mma(
            ct.astype(weights, v.dtype), _tokens(v, sample, step, kv_head, KEYS, size), sums * decay
        )

    result = ct.astype(sums * (1 / total), out.dtype)
    ct.store(out, (sample, tile, head, 0), ct.reshape(result, (1, QUERIES, 1, size)))


def attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, *, causal: bool) -> Tensor:
    """For `[B, S, H, D]` tensors and a bias of `[B, 1, 1, keys]`. Every query must see a key."""
    batch, queries, heads, size = q.shape
    out = q.new_empty(q.shape)
    key_bias = k[:, 0, 0] if bias is None else bias[:, 0, 0]  # unread, or the real one
    options = (size**-0.5, power_of_two_from(size), causal, bias is not None)
    launch(_kernel, (ct.cdiv(queries, QUERIES), heads, batch), q, k, v, key_bias, out, *options)
    return out
