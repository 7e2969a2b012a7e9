"""Attention with gradients: our forward, and cuDNN's backward on our output and log-sum-exp."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from ..ops.attention import attention_op


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, values: Tensor, scale: float, causal: bool) -> Tensor:
        out, lse = attention_op(query, key, values, None, None, scale, causal, 0, True)
        ctx.save_for_backward(query, key, values, out, lse)
        ctx.scale, ctx.causal = scale, causal
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, lse = ctx.saved_tensors
        grad, query, key, values, out = [each.transpose(1, 2) for each in (grad.contiguous(), *tensors)]
        no_seed = lse.new_empty((), dtype=torch.int64)
        grads = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default(
            *(grad, query, key, values, out, lse.unsqueeze(3), no_seed, no_seed, None, None, None),
            *(query.shape[2], key.shape[2], 0.0, ctx.causal),
            scale=ctx.scale,
        )
        return *[each.transpose(1, 2) for each in grads], None, None


def supports(query: Tensor, key: Tensor, values: Tensor, scale: float, causal: bool) -> bool:
    """Only where SDPA would choose cuDNN itself, so `sdpa_kernel` and deterministic mode are obeyed."""
    if not query.is_cuda or torch.compiler.is_compiling() or (causal and query.shape[1] != key.shape[1]):
        return False
    heads = query.transpose(1, 2), key.transpose(1, 2), values.transpose(1, 2)
    is_grouped = query.shape[2] != key.shape[2]
    choice = torch._fused_sdp_choice(*heads, None, 0.0, causal, scale=scale, enable_gqa=is_grouped)
    return choice == SDPBackend.CUDNN_ATTENTION.value


def attention_with_gradients(
    query: Tensor, key: Tensor, values: Tensor, scale: float, causal: bool
) -> Tensor:
    """cuDNN's plans are cached by the strides of q, and take the output's to be alike."""
    return _Attention.apply(query.contiguous(), key, values, scale, causal)
