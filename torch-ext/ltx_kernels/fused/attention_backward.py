"""Attention with gradients: our forward, and a backward that is ours for few keys, and otherwise cuDNN's."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from ..dispatch import rules
from ..ops import attention_backward as ops
from ..ops.attention import additive_mask, attention_op
from ..ops.registration import applier

# For the log-sum-exp of a query that sees no key, whose weights would otherwise be NaN.
LOWEST_LSE = -1e38


def _by_cudnn(
    grad: Tensor, query: Tensor, key: Tensor, values: Tensor, mask: Tensor | None, out: Tensor, lse: Tensor,
    scale: float, causal: bool,
) -> list[Tensor]:  # fmt: skip
    heads = [each.transpose(1, 2) for each in (grad.contiguous(), query, key, values, out)]
    queries, keys, bias = query.shape[1], key.shape[1], additive_mask(mask, None, query)
    if bias is not None:
        bias, lse = bias.expand(*lse.shape, keys), lse.clamp(min=LOWEST_LSE)
    no_seed = lse.new_empty((), dtype=torch.int64)
    grads = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default(
        *heads, lse.unsqueeze(3), no_seed, no_seed, bias, None, None, queries, keys, 0.0, causal, scale=scale
    )
    return [each.transpose(1, 2) for each in grads]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, values: Tensor, mask: Tensor | None, *rest: Any
    ) -> Tensor:
        ctx.scale, ctx.causal = rest
        out, lse = attention_op(query, key, values, mask, None, *rest, 0, True)
        ctx.save_for_backward(query, key, values, mask, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, values, mask, out, lse = ctx.saved_tensors
        operands = grad, query, key, values, mask, out, lse, ctx.scale
        is_ours = _is_ours(query, key, ctx.causal)
        grads = ops.attention_backward(*operands) if is_ours else _by_cudnn(*operands, ctx.causal)
        return *grads, None, None, None


_attention = applier(_Attention)


def _is_ours(query: Tensor, key: Tensor, causal: bool) -> bool:
    is_faster = not causal and rules.takes_our_attention_backward(query, key.shape[1])
    return is_faster and ops.supports(query, key)


def supports(
    query: Tensor, key: Tensor, values: Tensor, mask: Tensor | None, scale: float, causal: bool
) -> bool:
    """cuDNN's serves only where SDPA would choose it, so `sdpa_kernel` and deterministic mode are obeyed."""
    if torch.compiler.is_compiling() or (mask is not None and mask.requires_grad):
        return False
    if _is_ours(query, key, causal):
        return True
    if not query.is_cuda or (causal and query.shape[1] != key.shape[1]):
        return False
    heads = query.transpose(1, 2), key.transpose(1, 2), values.transpose(1, 2)
    is_grouped = query.shape[2] != key.shape[2]
    causal = causal and mask is None  # SDPA takes only one of the two
    choice = torch._fused_sdp_choice(*heads, mask, 0.0, causal, scale=scale, enable_gqa=is_grouped)
    return choice == SDPBackend.CUDNN_ATTENTION.value


def attention_with_gradients(
    query: Tensor, key: Tensor, values: Tensor, mask: Tensor | None, scale: float, causal: bool
) -> Tensor:
    """cuDNN's plans are cached by the strides of q, and take the output's to be alike."""
    return _attention(query.contiguous(), key, values, mask, scale, causal)
