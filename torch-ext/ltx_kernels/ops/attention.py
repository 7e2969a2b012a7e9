"""Attention over `[B, S, H, D]` tensors."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..dispatch.limits import MAX_HEAD_DIM
from . import attention_int8, checks
from .registration import inference_op, is_transformed, op

MAX_WINDOW = 2**62  # no tensor has more keys, and the op takes 64 bits
SDPA = torch._C._nn.scaled_dot_product_attention


def supports(head_dim: int) -> bool:
    return head_dim % 8 == 0 and 0 < head_dim <= MAX_HEAD_DIM


def _check_heads(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        checks.same_dtype(name, tensor, q)
        if tensor.dim() != 4:
            raise ValueError(f"{name} must be [B, S, H, D], got shape {tuple(tensor.shape)}")
    batch, _, heads, head_dim = q.shape
    if not supports(head_dim):
        raise ValueError(
            f"q must have a head_dim that is a multiple of 8, up to {MAX_HEAD_DIM}, got {head_dim}"
        )
    checks.has_shape("k", k, (batch, k.shape[1], k.shape[2], head_dim))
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


def _check_int8(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, window: int | None, return_lse: bool
) -> None:
    attention_int8.check(q, mask)
    checks.require(window is None, "window", "be None with int8=True")
    checks.require(not return_lse, "return_lse", "be False with int8=True")
    for name, tensor in (("q", q), ("k", k), ("v", v), ("mask", mask)):
        wants_gradient = tensor is not None and tensor.requires_grad and torch.is_grad_enabled()
        checks.require(not wants_gradient, name, "not require a gradient with int8=True, which has none")
    checks.require(not is_transformed(), "int8", "be False under torch.func: it has no gradient")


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
    int8: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`softmax(scale * q k^T + mask) v`; k and v may have fewer heads than q.

    `mask` is boolean (True attends) or additive, and broadcasts to `[B, H, Sq, Sk]`. `kv_lengths`,
    int32 `[B]`, counts each sample's valid keys. `causal` lets the last query see the last valid key,
    and `window=w` keeps only the w keys that end at the query. A query that sees no key gets zeros.
    `return_lse` adds the fp32 `[B, H, Sq]` log-sum-exp, which is -inf for such a query.

    `int8` computes in 8 bits, which is faster on thousands of keys and less accurate. It takes a head_dim of
    64 or 128 and a mask over the keys, and has no `window`, `return_lse` or gradients.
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
    if checks.flag("int8", int8):
        _check_int8(q, k, v, mask, window, return_lse)
        return attention_int8.attention_int8(q, k, v, mask, kv_lengths, scale, causal)
    result = attention_op(q, k, v, mask, kv_lengths, scale, causal, window or 0, return_lse)
    return result if return_lse else result[0]


def _visible(q: Tensor, keys: int, lengths: Tensor | None, causal: bool, window: int) -> Tensor | None:
    """Broadcasts to `[B, H, Sq, Sk]`; None if every query sees every key."""
    key = torch.arange(keys, device=q.device)
    if not causal and not window:
        return None if lengths is None else key < lengths
    own_key = (
        torch.arange(q.shape[1], device=q.device)[:, None]
        + (keys if lengths is None else lengths)
        - q.shape[1]
    )
    return (key <= own_key) & (key > own_key - window) if window else key <= own_key


def additive_mask(mask: Tensor | None, visible: Tensor | None, like: Tensor) -> Tensor | None:
    bias = None if mask is None or mask.dtype == torch.bool else mask.to(like.dtype)
    for allowed in (mask if bias is None else None, visible):
        if allowed is not None:
            bias = torch.where(allowed, like.new_zeros(()) if bias is None else bias, -math.inf)
    return None if bias is None else bias[(None,) * (4 - bias.dim())]


def _like_attention(q: Tensor, *others: object) -> tuple[Tensor, Tensor]:
    return_lse = others[-2]
    lse_shape = (q.shape[0], q.shape[2], q.shape[1]) if return_lse else (0,)
    return q.new_empty(q.shape), q.new_empty(lse_shape, dtype=torch.float32)


@op(_like_attention, path="attention")
def attention_op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    kv_lengths: Tensor | None,
    scale: float,
    causal: bool,
    window: int,
    return_lse: bool,
    arch: int,
) -> tuple[Tensor, Tensor]:
    """On a GPU this only serves gradients, so it keeps the dtype that PyTorch's fused backward wants."""
    _check_heads(q, k, v)
    keys, group = k.shape[1], q.shape[2] // max(k.shape[2], 1)
    lengths = None
    if kv_lengths is not None:
        lengths = kv_lengths.clamp(0, keys)[:, None, None, None]
        valid = torch.arange(keys, device=q.device)[:, None, None] < lengths
        k, v = torch.where(valid, k, 0), torch.where(valid, v, 0)
    narrow = q.is_cuda and not return_lse and (mask is None or mask.dtype in (torch.bool, q.dtype))
    queries, k, v = (each.to(q.dtype if narrow else torch.float32).transpose(1, 2) for each in (q, k, v))
    k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)

    fused = not return_lse and scale > 0 and keys > 0
    plainly_causal = (
        fused and causal and not window and mask is None and lengths is None and keys == q.shape[1]
    )
    bias = (
        None if plainly_causal else additive_mask(mask, _visible(q, keys, lengths, causal, window), queries)
    )
    blind = q.new_zeros((1, 1, 1, 1), dtype=torch.bool)
    if bias is not None:  # a row of -inf would give NaN, and NaN gradients
        blind = (bias == -math.inf).all(-1, keepdim=True)
        bias = bias.masked_fill(blind, 0).expand(-1, -1, -1, keys).contiguous()

    lse = q.new_empty(0, dtype=torch.float32)
    with torch.autocast(q.device.type, enabled=False):
        if fused:
            out = SDPA(queries, k, v, bias, is_causal=bool(plainly_causal), scale=scale)
        else:
            scores = queries @ k.mT * scale + (0 if bias is None else bias)
            out = scores.softmax(-1) @ v
            if return_lse:
                lse = scores.logsumexp(-1).masked_fill(blind[..., 0], -math.inf)
    return (out if bias is None else out.masked_fill(blind, 0)).transpose(1, 2).to(q.dtype), lse


@inference_op(path="attention")
def attention_softcap(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, kv_lengths: Tensor | None, scale: float,
    causal: bool, window: int, softcap: float, arch: int,
) -> Tensor:  # fmt: skip
    """A scaled score s becomes `softcap * tanh(s / softcap)` before the mask is added."""
    _check_heads(q, k, v)
    checks.require(softcap > 0 and scale > 0, "softcap", "be positive, and so must scale")
    lengths = None if kv_lengths is None else kv_lengths.clamp(0, k.shape[1])[:, None, None, None]
    if lengths is not None:
        v = torch.where(torch.arange(k.shape[1], device=q.device)[:, None, None] < lengths, v, 0)
    group = q.shape[2] // max(k.shape[2], 1)
    keys, values = [each.float().transpose(1, 2).repeat_interleave(group, dim=1) for each in (k, v)]
    with torch.autocast(q.device.type, enabled=False):
        scores = softcap * (q.float().transpose(1, 2) @ keys.mT * (scale / softcap)).tanh()
        bias = additive_mask(mask, _visible(q, k.shape[1], lengths, causal, window), scores)
        if bias is not None:
            scores = torch.where(bias == -math.inf, bias, scores + bias)
        return (torch._safe_softmax(scores, -1) @ values).transpose(1, 2).to(q.dtype)
