from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional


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


def _bias(mask: Tensor | None, visible: Tensor | None, like: Tensor) -> Tensor | None:
    bias = None if mask is None or mask.dtype == torch.bool else mask.to(like.dtype)
    for allowed in (mask if bias is None else None, visible):
        if allowed is not None:
            bias = torch.where(allowed, like.new_zeros(()) if bias is None else bias, -math.inf)
    return None if bias is None else bias[(None,) * (4 - bias.dim())]


def attention(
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
    bias = None if plainly_causal else _bias(mask, _visible(q, keys, lengths, causal, window), queries)
    blind = q.new_zeros((1, 1, 1, 1), dtype=torch.bool)
    if bias is not None:  # a row of -inf would give NaN, and NaN gradients
        blind = (bias == -math.inf).all(-1, keepdim=True)
        bias = bias.masked_fill(blind, 0).expand(-1, -1, -1, keys).contiguous()

    lse = q.new_empty(0, dtype=torch.float32)
    with torch.autocast(q.device.type, enabled=False):
        if fused:
            out = functional.scaled_dot_product_attention(
                queries, k, v, bias, is_causal=bool(plainly_causal), scale=scale
            )
        else:
            scores = queries @ k.mT * scale + (0 if bias is None else bias)
            out = scores.softmax(-1) @ v
            if return_lse:
                lse = scores.logsumexp(-1).masked_fill(blind[..., 0], -math.inf)
    return (out if bias is None else out.masked_fill(blind, 0)).transpose(1, 2).to(q.dtype), lse
