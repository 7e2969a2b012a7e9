"""Attention in 8 bits. The reference rounds as Hopper's kernel does: see kernel_src/attention/int8."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from ..dispatch.limits import HIDDEN_GAP, INT8_BLOCK_N
from . import checks
from .quantized import E4M3, rounded, scale_for
from .registration import inference_op

HEAD_DIMS = (64, 128)
BYTES_PER_OCTAVE, TOP_BYTE = 8, 126  # of e4m3
QUERIES_AT_ONCE = 1024


def check(q: Tensor, mask: Tensor | None) -> None:
    checks.require(q.shape[3] in HEAD_DIMS, "q", f"have a head_dim of 64 or 128 for INT8, got {q.shape[3]}")
    checks.require(q.dtype != torch.float32, "q", "be float16 or bfloat16 for INT8")
    is_shared = mask is None or mask.dim() < 2 or mask.shape[-2] <= 1 or mask.stride(-2) == 0
    checks.require(is_shared, "mask", "be the same for all queries for INT8: [B or 1, H or 1, 1, Sk]")


def _key_bias(mask: Tensor | None, q: Tensor, keys: int) -> Tensor:
    """`[B, H, Sk]`."""
    batch, queries, heads, _ = q.shape
    if mask is None:
        return q.new_zeros((batch, heads, keys), dtype=torch.float32)
    row = mask.expand(batch, heads, queries, keys)[:, :, 0]
    return torch.where(row, 0.0, -math.inf) if row.dtype == torch.bool else row.float()


def _centered(x: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
    """In whole tiles, with zeros for the keys that are not seen; and the mean of the others."""
    mean = torch.where(seen, x.float(), 0).sum(0) / seen.sum().clamp(min=1)
    return functional.pad(torch.where(seen, x - mean, 0), (0, 0, 0, -len(x) % INT8_BLOCK_N)), mean


def _through(dtype: torch.dtype, x: Tensor, dims: tuple[int, ...]) -> Tensor:
    """Rounded to 8 bits with one scale over `dims`, and widened again."""
    scales = scale_for(x.abs().amax(dims, keepdim=True), dtype)
    return rounded(x * scales.reciprocal(), dtype).float() * scales


def _weights(scores: Tensor) -> Tensor:
    """An e4m3 byte is about eight times its logarithm. It counts down from the largest score so far."""
    tiles = scores.unflatten(1, (-1, INT8_BLOCK_N))
    tops = tiles.amax(2, keepdim=True).cummax(1).values.clamp(min=torch.finfo(torch.float32).min)
    levels = (tiles - tops) * (BYTES_PER_OCTAVE / math.log(2)) + TOP_BYTE
    weights = levels.round().clamp(min=0).to(torch.uint8).view(E4M3).float()
    return (weights * (tops - tops[:, -1:]).exp()).flatten(1)


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float, causal: bool) -> Tensor:
    """For one KV head, its valid keys, and the `[Sq, group, D]` queries that share it."""
    seen = ((bias >= bias.amax(1, keepdim=True) - HIDDEN_GAP) & (bias > -math.inf)).any(0)[:, None]
    keys = _through(torch.int8, _centered(k, seen)[0].unflatten(0, (-1, INT8_BLOCK_N)), (1, 2)).flatten(0, 1)
    values, mean = _centered(v, seen)
    values, queries = _through(E4M3, values, (0,)), _through(torch.int8, q.float(), (2,)) * scale
    bias = functional.pad(bias, (0, len(keys) - len(k)), value=-math.inf)
    places = torch.arange(len(keys), device=q.device)
    last_keys = torch.arange(len(q), device=q.device) + len(k) - (len(q) if causal else 1)
    parts = []
    for own, last in zip(queries.split(QUERIES_AT_ONCE), last_keys.split(QUERIES_AT_ONCE)):
        weights = _weights(
            (own @ keys.T + bias).masked_fill(places > last[:, None, None], -math.inf).flatten(0, 1)
        )
        sums = weights.sum(1, keepdim=True)
        parts.append(torch.where(sums == 0, 0, weights @ values / sums + mean).view_as(own))
    return torch.cat(parts)


@inference_op(path="int8")
def attention_int8(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    kv_lengths: Tensor | None,
    scale: float,
    causal: bool,
    arch: int,
) -> Tensor:
    check(q, mask)
    out, (batch, keys, kv_heads, _) = q.new_zeros(q.shape), k.shape
    if not out.numel():
        return out
    lengths = [keys] * batch if kv_lengths is None else kv_lengths.clamp(0, keys).tolist()
    bias, group = _key_bias(mask, q, keys), q.shape[2] // kv_heads
    with torch.autocast(q.device.type, enabled=False):
        for sample, length in enumerate(lengths):
            for head in range(kv_heads if length else 0):
                own, valid = slice(head * group, (head + 1) * group), (sample, slice(length), head)
                operands = q[sample, :, own], k[valid], v[valid], bias[sample, own, :length]
                out[sample, :, own] = _attend(*operands, scale, causal)
    return out
