"""Attention over `[B, S, H, D]` tensors."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from . import arch, checks, unchecked

MAX_HEAD_SIZE = 256
MAX_WINDOW = 2**62  # no tensor has more keys, and the op takes 64 bits


def _check_heads(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        checks.same_dtype(name, tensor, q)
        if tensor.dim() != 4:
            raise ValueError(f"{name} must be [B, S, H, D], got shape {tuple(tensor.shape)}")
    batch, _, heads, size = q.shape
    if size % 8 or not 0 < size <= MAX_HEAD_SIZE:
        raise ValueError(
            f"q must have a head size that is a multiple of 8, up to {MAX_HEAD_SIZE}, got {size}"
        )
    checks.has_shape("k", k, (batch, k.shape[1], k.shape[2], size))
    checks.has_shape("v", v, k.shape)
    if heads != k.shape[2] and (k.shape[2] == 0 or heads % k.shape[2]):
        raise ValueError(f"k must have a number of heads that divides q's {heads}, got {k.shape[2]}")


def _check_mask(mask: Tensor, q: Tensor, k: Tensor) -> None:
    if not isinstance(mask, Tensor) or mask.dtype not in (torch.bool, *checks.DTYPES):
        raise TypeError(
            f"mask must be a bool, float16, bfloat16 or float32 tensor, got {checks.kind_of(mask)}"
        )
    checks.on_device("mask", mask, q)
    checks.broadcasts("mask", mask, (q.shape[0], q.shape[2], q.shape[1], k.shape[1]))


def _check_lengths(kv_lengths: Tensor, q: Tensor) -> None:
    if not isinstance(kv_lengths, Tensor) or kv_lengths.dtype != torch.int32:
        raise TypeError(f"kv_lengths must be an int32 tensor, got {checks.kind_of(kv_lengths)}")
    checks.on_device("kv_lengths", kv_lengths, q)
    checks.has_shape("kv_lengths", kv_lengths, q.shape[:1])


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    mask: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    window: int | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`softmax(scale * q k^T + mask) v`; k and v may have fewer heads than q.

    `mask` is boolean (True attends) or additive, and broadcasts to `[B, H, Sq, Sk]`. `kv_lengths`,
    int32 `[B]`, counts each sample's valid keys. `causal` lets the last query see the last valid key,
    and `window=w` keeps only the w keys that end at the query. A query that sees no key gets zeros.
    `return_lse` adds the fp32 `[B, H, Sq]` log-sum-exp, which is -inf for such a query.
    """
    _check_heads(q, k, v)
    if mask is not None:
        _check_mask(mask, q, k)
    if kv_lengths is not None:
        _check_lengths(kv_lengths, q)
    if window is not None:
        if not checks.is_integer(window) or window < 1:
            raise ValueError(f"window must be a positive integer, got {window!r}")
        window = min(checks.integer(window), MAX_WINDOW)
    scale = checks.number("scale", 1 / math.sqrt(q.shape[-1]) if scale is None else scale)
    causal, return_lse = checks.flag("causal", causal), checks.flag("return_lse", return_lse)
    result = unchecked.attention(
        q, k, v, mask, kv_lengths, scale, causal, window or 0, return_lse, arch.forced
    )
    return result if return_lse else result[0]
