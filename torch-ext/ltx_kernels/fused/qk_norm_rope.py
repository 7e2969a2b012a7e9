"""The norms of q and k, and RoPE, in one kernel."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..dispatch import rules
from ..ops import rope as ops
from ..ops.checks import can_broadcast
from ..patching.guards import are_alike, are_beside, is_plain_tensor, needs_gradients
from ..patching.pending import Activation, like, value
from ..patching.prepared import attach, copies_of
from .autocast import narrowed
from .children import call
from .norm_modulate import fusable_rms


class Rope(NamedTuple):
    """Tables that broadcast to `[B, S, H, span]`. They may hold one value a pair."""

    cos: Tensor
    sin: Tensor
    span: int  # the columns that turn together: a head's, or all of a token's
    interleaved: bool
    promotes: bool = False  # wider tables widen the result
    is_partial: bool = False  # `span` is only the start of a head
    rounds_products: bool = False  # the model turns halves in x's dtype, one op at a time


def alternate(table: Tensor, first: int) -> Tensor:
    return table[..., first::2].contiguous()


def rope_of_pairs(cos: Any, sin: Any) -> Rope | None:
    """From `[B, S, width]` tables that repeat each value, for all heads together."""
    if cos.dim() != 3 or cos.shape != sin.shape:
        return None
    span = cos.shape[-1]
    cos, sin = copies_of(cos, sin) or (cos, sin)
    return Rope(cos.unsqueeze(2), sin.unsqueeze(2), span, True)


def repeat_pairs(table: Tensor) -> Tensor:
    """The prepared table that has each of these values twice."""
    return attach(table.repeat_interleave(2, dim=-1), table)


def rope_of_halves(cos: Any, sin: Any) -> Rope | None:
    """From `[B, H, S, head_dim / 2]` tables."""
    if cos.dim() != 4 or cos.shape != sin.shape:
        return None
    span = 2 * cos.shape[-1]
    cos, sin = copies_of(cos, sin) or (cos.transpose(1, 2), sin.transpose(1, 2))
    return Rope(cos, sin, span, False)


def prepare_halves(table: Tensor) -> Tensor:
    """The ops with gradients want a value for each half, and every layer would save a copy of its own."""
    return attach(table, table.transpose(1, 2).tile(2)) if torch.is_grad_enabled() else table


def rope_of_alternates(tables: Any, head_dim: int) -> Rope | None:
    """From `[B, S, 1, head_dim]` tables, of which a pair takes its first cosine and its second sine."""
    cos, sin = tables
    if cos.shape[2:] != (1, head_dim) or cos.shape != sin.shape:
        return None
    cos, sin = copies_of(cos, sin) or (alternate(cos, 0), alternate(sin, 1))
    return Rope(cos, sin, head_dim, True)


def prepare_alternates(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return attach(cos, alternate(cos, 0)), attach(sin, alternate(sin, 1))


def _real_and_imaginary(table: Tensor) -> Tensor:
    return torch.view_as_real(table.resolve_conj()).movedim(-1, 0).contiguous()[:, None, :, None]


def rope_of_complex(table: Tensor, head_dim: int) -> Rope | None:
    """From a complex `[S, head_dim / 2]` table."""
    if not table.is_complex() or table.shape[1:] != (head_dim // 2,):
        return None
    (both,) = copies_of(table) or [_real_and_imaginary(table)]
    cos, sin = both.unbind()
    return Rope(cos, sin, head_dim, True)


def prepare_complex(table: Tensor) -> Tensor:
    return attach(table, _real_and_imaginary(table))


def covers(rope: Rope | None, x: Activation) -> bool:
    """Whether the tables fit the projections of x, which is `[B, S, width]`."""
    return (
        rope is not None
        and rope.span % 2 == 0
        and len(x.shape) == 3
        and are_beside(like(x), rope.cos, rope.sin)
        and can_broadcast(rope.cos.shape[:2], x.shape[:2])
    )


def _spans(x: Tensor, span: int) -> Tensor:
    return x if x.dim() == 4 and x.shape[3] == span else x.view(*x.shape[:2], -1, span)


def _promoted(x: Tensor, rope: Rope) -> Tensor:
    is_widened = rope.promotes and x.dtype != rope.cos.dtype
    return _spans(x.to(torch.promote_types(x.dtype, rope.cos.dtype)) if is_widened else x, rope.span)


def _rotate(x: Tensor, rope: Rope) -> Tensor:
    rotate = ops.rope_op if is_plain_tensor(x) else ops.rope_op.reference
    return rotate(_promoted(x, rope), rope.cos, rope.sin, rope.interleaved)


def _for_both_halves(rope: Rope) -> Rope:
    if rope.interleaved or rope.cos.shape[-1] == rope.span:
        return rope
    return rope._replace(cos=rope.cos.tile(2), sin=rope.sin.tile(2))


def _with_wide_norms(norms: list[nn.Module], inputs: list[Tensor], rope: Rope) -> list[Tensor] | None:
    """For one or two `[B, S, width]` tensors of one shape. None if the kernel does not take them."""
    first, found = inputs[0], [fusable_rms(norm, x) for norm, x in zip(norms, inputs)]
    weights = [each.weight for each in found if each is not None]
    if (
        found[0] is None
        or any(each is None or each.eps != found[0].eps for each in found)
        or not ops.supports_wide_norm(first.dtype, first.shape[2], rope.span, rope.cos, rope.sin)
        or not are_alike(*inputs, *weights)
        or needs_gradients(*inputs, *weights, rope.cos, rope.sin)
    ):
        return None
    query, key = [*(_spans(each, rope.span) for each in inputs), None][:2]
    terms = (*[*weights, None][:2], rope.cos, rope.sin, found[0].eps, rope.interleaved)
    return list(ops.wide_norm_rope(query, key, *terms)[: len(inputs)])


def _normed(norm: nn.Module, x: Tensor) -> Tensor:
    return value(narrowed(call(norm, x)))


def _norm_and_rotate(norms: list[nn.Module], x: Tensor, rope: Rope) -> Tensor:
    """One of q and k, with its norm if it has one."""
    fused = _with_wide_norms(norms, [x], rope) if norms and _has_wide_norm(x, rope) else None
    if fused is not None:
        return fused[0]
    return _rotate(_normed(norms[0], x) if norms else x, _for_both_halves(rope))


def _has_wide_norm(x: Tensor, rope: Rope) -> bool:
    return x.dim() == 3 and x.shape[2] > rope.span and not rope.promotes


def qk_norm_rope(
    norms: list[nn.Module], query: Tensor, key: Tensor, rope: Rope | None, key_rope: Rope | None = None
) -> tuple[Tensor, Tensor]:
    """q and k come as their norms take them, `[B, S, width]` or `[B, S, H, D]`; they may leave as either."""
    if rope is None:
        if norms:
            query = _normed(norms[0], query)
            key = _normed(norms[1], key)
        return query, key
    if rope.is_partial:
        query, key = qk_norm_rope(norms, query, key, None)
        turned = qk_norm_rope(
            [], query[..., : rope.span], key[..., : rope.span], rope._replace(is_partial=False)
        )
        return torch.cat([turned[0], query[..., rope.span :]], -1), torch.cat(
            [turned[1], key[..., rope.span :]], -1
        )
    # One launch saves a read of the tables. If the heads share those, holding both inputs costs more.
    has_small_tables = len(norms) > 0 and rope.cos.shape[2] == 1 and _has_wide_norm(query, rope)
    if key_rope is not None or query.shape[:2] != key.shape[:2] or has_small_tables:
        query = _norm_and_rotate(norms[:1], query, rope)
        return query, _norm_and_rotate(norms[1:], key, rope if key_rope is None else key_rope)
    if norms and _has_wide_norm(query, rope) and query.shape == key.shape:
        both = _with_wide_norms(norms, [query, key], rope)
        if both is not None:
            return both[0], both[1]
    rope = _for_both_halves(rope)
    if norms and query.shape[-1] == rope.span and are_alike(query, key):
        first, second = fusable_rms(norms[0], query), fusable_rms(norms[1], key)
        keeps_dtype = not rope.promotes or rope.cos.dtype == query.dtype
        if first is not None and second is not None and first.eps == second.eps and keeps_dtype:
            query, key = _spans(query, rope.span), _spans(key, rope.span)
            return ops.norm_rope_qk(
                query, key, first.weight, second.weight, *rope[:2], first.eps, rope.interleaved
            )
    if norms:
        query = _normed(norms[0], query)
        key = _normed(norms[1], key)
    if are_alike(query, key):
        rounds_first = rope.rounds_products and rope.cos.dtype == query.dtype and rules.rounds_as_stock()
        query, key = _promoted(query, rope), _promoted(key, rope)
        return ops.rope_qk(query, key, rope.cos, rope.sin, rope.interleaved, rounds_first)
    return _rotate(query, rope), _rotate(key, rope)
