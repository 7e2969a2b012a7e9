"""The gradients of attention over few keys."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from . import checks
from .attention import additive_mask
from .registration import backward_op, like_first

HEAD_DIMS = (64, 128)


def supports(q: Tensor, k: Tensor) -> bool:
    is_sized = q.shape[3] in HEAD_DIMS and k.shape[2] == q.shape[2] and q.numel() > 0 and k.numel() > 0
    return is_sized and q.dtype != torch.float32


@backward_op(lambda grad, q, k, v, *_: (like_first(q), like_first(k), like_first(v)))
def attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, out: Tensor, lse: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Of q, k and v. The reference reads neither `out` nor `lse`, so that it can be differentiated."""
    checks.require(q.numel() > 0 and k.numel() > 0, "q", "not be empty, nor k")
    checks.require(q.shape[3] in HEAD_DIMS, "q", "have a head_dim of 64 or 128")
    checks.require(q.dtype != torch.float32, "q", "be float16 or bfloat16")
    checks.require(k.shape[2] == q.shape[2], "k", "have the heads of q")
    grads, queries, keys, values = [each.float().transpose(1, 2) for each in (grad, q, k, v)]
    bias = additive_mask(mask, None, queries)
    checks.require(bias is None or bias.shape[2] == 1, "mask", "be the same for all queries")
    with torch.autocast(q.device.type, enabled=False):
        scores = queries @ keys.mT * scale + (0 if bias is None else bias)
        blind = (scores == -math.inf).all(-1, keepdim=True)
        weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
        of_weights = grads @ values.mT
        of_scores = scale * weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True))
        results = of_scores @ keys, of_scores.mT @ queries, weights.mT @ grads
    grad_q, grad_k, grad_v = [each.transpose(1, 2).to(q.dtype) for each in results]
    return grad_q, grad_k, grad_v
