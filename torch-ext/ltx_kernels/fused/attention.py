"""From an attention module's input to q, k and v, and from those to the heads side by side."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..dispatch import rules
from ..ops import attention as ops
from ..ops import attention_int8, fp8
from ..ops.quantized import FP8, Format
from ..patching.guards import are_alike, bare_mark, is_recast, is_stock_sdpa, needs_gradients
from ..patching.marks import mark_of
from ..patching.pending import Activation, Pending, release, value
from . import attention_backward
from .children import call
from .linear import has_effects, joint_linear, linear
from .qk_norm_rope import Rope, qk_norm_rope
from .quantized import Quantizable, Quantized


class AttentionSpec(NamedTuple):
    """The children that make one stream's q, k and v, by name. Joint attention has one for each stream."""

    projections: tuple[str, ...]  # three, or one whose outputs lie side by side
    norms: tuple[str, ...] = ()  # of q and of k
    norms_span_heads: bool = False
    widths: Callable[[Any], list[int]] | None = None  # from the module to those of one projection's parts
    # What only hooks and dropout can tell.
    projects_values_first: bool = False
    norms_take_heads_first: bool = False  # `[B, H, S, D]`


def _project(module: Any, spec: AttentionSpec, x: Activation, context: Activation | None) -> Sequence[Tensor]:
    layers = [module._modules[name] for name in spec.projections]
    if len(layers) == 1:
        joined = value(linear(module, layers[0], x))
        return joined.chunk(3, dim=-1) if spec.widths is None else joined.split(spec.widths(module), dim=-1)
    if spec.projects_values_first:
        source = x if context is None else context
        in_order = (layers[2], source), (layers[0], x), (layers[1], source)
        if any(has_effects(*each) for each in in_order):
            values, query, key = [value(linear(module, *each)) for each in in_order]
            return query, key, values
    if context is None:
        return joint_linear(module, layers, x)
    return [value(linear(module, layers[0], x)), *joint_linear(module, layers[1:], context)]


def qkv(
    module: Any,
    spec: AttentionSpec,
    x: Activation,
    context: Activation | None = None,
    *,
    heads: int = -1,
    head_dim: int = -1,
    rope: Rope | None = None,
    key_rope: Rope | None = None,
    is_last_use: bool = False,
) -> list[Tensor]:
    """Each `[B, S, H, D]`; give `heads` or `head_dim`. The caller has seen that RoPE `covers` its inputs.

    With `is_last_use`, nothing reads x later.
    """
    parts = _project(module, spec, x, context)
    if is_last_use:
        release(x)

    def split(each: Tensor) -> Tensor:
        sizes = each.shape
        return each.view(sizes[0], math.prod(sizes[1:-1]) if len(sizes) > 4 else sizes[1], heads, head_dim)

    norms = [module._modules[name] for name in spec.norms]
    if not norms and rope is None:
        return [split(each) for each in parts]
    if spec.norms_span_heads:
        parts = list(parts)  # handed over, so that each is freed once its norm has run
        query, key = qk_norm_rope(norms, parts.pop(0), parts.pop(0), rope, key_rope)
        return [split(query), split(key), split(parts[0])]
    query, key = split(parts[0]), split(parts[1])
    if spec.norms_take_heads_first and not all(bare_mark(each) for each in norms):
        query = value(call(norms[0], query.transpose(1, 2))).transpose(1, 2)
        key, norms = value(call(norms[1], key.transpose(1, 2))).transpose(1, 2), []
    return [*qk_norm_rope(norms, query, key, rope, key_rope), split(parts[2])]


class CausalMask(Pending):
    """Of a prompt, whose queries are its keys. Its value is the model's own mask, which may be None."""

    def __init__(self, keys: Tensor | None, window: int, stock: Callable[[], Any]) -> None:
        self.keys, self.window = keys, window  # `[B, 1, 1, S]`, or None if all count; zero for no window
        self._stock = functools.cache(stock)

    def value(self) -> Any:
        return self._stock()


class PendingAttention(Quantizable):
    """It lets go of q, k and v as soon as it has run."""

    like: Any

    def __init__(self, operands: tuple[Any, ...], scale: float, causal: bool, window: int) -> None:
        self._operands: Any = operands
        self._scale, self._causal, self._window, self.like = scale, causal, window, operands[0]
        batch, queries, heads, head_dim = self.like.shape
        self.shape = (batch, queries, heads * head_dim)

    def value(self) -> Tensor:
        if self._operands is not None:
            out = ops.attention_op(*self._operands, None, self._scale, self._causal, self._window, False)[0]
            self.like, self._operands = out.flatten(2), None
        return self.like

    def quantized(self, format: Format) -> Quantized | None:
        if self._operands is None or format is not FP8 or self._window:
            return None
        rows = Quantized(FP8, self.like.dtype, *fp8.attention_fp8(*self._operands, self._scale, self._causal))
        self.like = self._operands = None
        return rows


def _is_mask_of_keys(mask: Tensor, query: Tensor) -> bool:
    return (
        type(mask) is Tensor
        and mask.dim() == 4
        and mask.shape[2] == 1
        and mask.dtype in (torch.bool, query.dtype)
        and mask.device == query.device
    )


def attention(
    owner: nn.Module, query: Tensor, key: Tensor, values: Tensor, mask: Any, scale: float,
    causal: bool, stock: Any,
) -> Activation:  # fmt: skip
    """SDPA, from `[B, S, H, D]` tensors to `[B, S, H * D]`. `stock()` is the model's own call."""
    window = 0
    if isinstance(mask, CausalMask):
        mask, window, causal = mask.keys, mask.window * (mask.window < key.shape[1]), True
    in_int8 = (
        mark_of(owner).precision.int8_attention
        and not window
        and query.shape[3] in attention_int8.HEAD_DIMS
        and rules.takes_int8_attention(query, key, causal)
    )
    if not (
        (in_int8 or (ops.supports(query.shape[3]) and rules.takes_our_attention(query)))
        and are_alike(query, key, values)
        and not is_recast(query)
        and is_stock_sdpa()
        and (mask is None or _is_mask_of_keys(mask, query))
    ):
        return stock()
    if needs_gradients(query, key, values, mask):
        inputs = query, key, values, mask, scale, causal
        if window or not attention_backward.supports(*inputs):
            return stock()
        return attention_backward.attention_with_gradients(*inputs).flatten(2)
    operands = (query, *align_keys(query, key, values, causal), mask)
    if in_int8:
        return attention_int8.attention_int8(*operands, None, scale, causal).flatten(2)
    return PendingAttention(operands, scale, causal, window)


def eager_attention(
    query: Tensor, key: Tensor, values: Tensor, mask: Any, scale: float, softcap: float | None, stock: Any
) -> Tensor:
    """As `attention`, for a model that would hold its scores: any mask, any head_dim, and soft-capping."""
    if not (
        ops.supports(query.shape[3])
        and rules.takes_eager_attention(query)
        and are_alike(query, key, values, mask)
        and (mask is None or (mask.dim() == 4 and mask.shape[3] == key.shape[1]))
        and not (is_recast(query) or needs_gradients(query, key, values, mask))
        and scale > 0
        and (softcap is None or softcap > 0)
    ):
        return stock()
    operands = (query, key, values, mask, None, scale, False, 0)
    return (
        ops.attention_softcap(*operands, softcap) if softcap else ops.attention_op(*operands, False)[0]
    ).flatten(2)


def align_keys(query: Tensor, key: Tensor, values: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    """SDPA's causal mask starts at the top left: a static KV cache's prefill has unwritten keys after it."""
    queries = query.shape[1]
    return (key[:, :queries], values[:, :queries]) if causal and key.shape[1] > queries else (key, values)
