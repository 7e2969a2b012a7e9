"""Attention with gradients: our forward, and cuDNN's backward on our output and log-sum-exp."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from ..ops.attention import attention_op
from ..ops.registration import applier

# cuDNN gives each 64 keys of a head one block, which goes through all the queries.
KEYS_PER_BLOCK, WANTED_BLOCKS, MIN_QUERIES = 64, 264, 512
# For the log-sum-exp of a query that sees no key, whose weights would otherwise be NaN.
LOWEST_LSE = -1e38


def _parts(query: Tensor, key: Tensor) -> int:
    """With few keys, each of this many runs of queries counts as a sample, so that the card is full."""
    (batch, queries, heads, _), parts = query.shape, 1
    blocks = batch * heads * -(-key.shape[1] // KEYS_PER_BLOCK)
    while (
        2 * parts * blocks <= WANTED_BLOCKS
        and queries % (2 * parts) == 0
        and queries >= 2 * parts * MIN_QUERIES
    ):
        parts *= 2
    return parts


def _bias(mask: Tensor, query: Tensor, key: Tensor, parts: int) -> Tensor:
    batch, queries, heads, _ = query.shape
    bias = mask if mask.dtype != torch.bool else torch.where(mask, 0.0, -torch.inf).to(query.dtype)
    rows = bias[:, None].expand(batch, parts, heads, 1, key.shape[1]).contiguous()
    return rows.flatten(0, 1).expand(-1, -1, queries // parts, -1)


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
        grad, shape, bias = grad.contiguous(), query.shape, None
        parts = 1 if ctx.causal else _parts(query, key)
        if mask is not None:
            bias, lse = _bias(mask, query, key, parts), lse.clamp(min=LOWEST_LSE)
        if parts > 1:
            grad, query, out = [each.view(parts * shape[0], -1, *shape[2:]) for each in (grad, query, out)]
            key, values = key.repeat_interleave(parts, dim=0), values.repeat_interleave(parts, dim=0)
            lse = lse.unflatten(2, (parts, -1)).transpose(1, 2).contiguous().flatten(0, 1)
        no_seed = lse.new_empty((), dtype=torch.int64)
        grads = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default(
            *[each.transpose(1, 2) for each in (grad, query, key, values, out)],
            *(lse.unsqueeze(3), no_seed, no_seed, bias, None, None, query.shape[1], key.shape[1], 0.0,
              ctx.causal),
            scale=ctx.scale,
        )  # fmt: skip
        of_query, *others = [each.transpose(1, 2) for each in grads]
        if parts > 1:
            of_query, others = (
                of_query.reshape(shape),
                [each.unflatten(0, (-1, parts)).sum(1) for each in others],
            )
        return of_query, *others, None, None, None


_attention = applier(_Attention)


def supports(
    query: Tensor, key: Tensor, values: Tensor, mask: Tensor | None, scale: float, causal: bool
) -> bool:
    """Only where SDPA would choose cuDNN itself, so `sdpa_kernel` and deterministic mode are obeyed."""
    if not query.is_cuda or torch.compiler.is_compiling() or (causal and query.shape[1] != key.shape[1]):
        return False
    if mask is not None and (causal or mask.requires_grad):
        return False
    heads = query.transpose(1, 2), key.transpose(1, 2), values.transpose(1, 2)
    is_grouped = query.shape[2] != key.shape[2]
    choice = torch._fused_sdp_choice(*heads, mask, 0.0, causal, scale=scale, enable_gqa=is_grouped)
    return choice == SDPBackend.CUDNN_ATTENTION.value


def attention_with_gradients(
    query: Tensor, key: Tensor, values: Tensor, mask: Tensor | None, scale: float, causal: bool
) -> Tensor:
    """cuDNN's plans are cached by the strides of q, and take the output's to be alike."""
    return _attention(query.contiguous(), key, values, mask, scale, causal)
