"""A norm, with the residual add before it and the modulation after it, in one kernel."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..dispatch import rules
from ..ops import norms
from ..ops.quantized import Format
from ..patching.guards import are_alike, are_beside, bare_mark, is_autocast, is_recast, parameter
from ..patching.marks import mark_of
from ..patching.patch import RUN_STOCK
from ..patching.pending import Activation, like, value
from .autocast import PendingWide
from .children import call
from .quantized import Quantizable, Quantized
from .residual import Modulation, PendingResidual, add, fits, summed, with_tables


class NormSpec(NamedTuple):
    """How a class normalises the last dimension."""

    eps: str = "eps"  # the attribute
    has_bias: bool = False  # as an attribute, which may be None
    centered: bool = False  # LayerNorm, not RMSNorm
    is_pytorchs: bool = False  # it has a `normalized_shape`, and follows autocast
    promotes: bool = False  # it rounds before its weight, and a wider weight widens the result
    unit_offset: bool = False  # it scales by `1 + weight`, a sum that must not be rounded
    in_fp32: bool = False  # it widens x and its parameters, and rounds the result to x's dtype


class Norm(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    centered: bool


def _is_widened(spec: NormSpec, x: Activation) -> bool:
    """Whether autocast may make the result fp32."""
    return spec.is_pytorchs and not spec.in_fp32 and is_autocast(like(x))


def _read(module: Any, spec: NormSpec, x: Activation) -> Norm | None:
    """The module as a norm that keeps x's dtype, autocast aside, if it is one."""
    weight, eps, kind = parameter(module, "weight"), getattr(module, spec.eps), like(x)
    bias = parameter(module, "bias") if spec.has_bias else None
    width = x.shape[-1:]
    if spec.is_pytorchs and (eps is None or module.normalized_shape != width or is_recast(kind)):
        return None
    agree = are_beside if spec.in_fp32 else are_alike
    if spec.unit_offset or not agree(kind, weight, bias) or (bias is not None and not spec.centered):
        return None
    return Norm(weight, bias, eps, spec.centered) if weight is None or weight.shape == width else None


def fusable(module: nn.Module, x: Activation, is_rounded: bool = False) -> Norm | None:
    """With `is_rounded`, the result goes only where autocast would round it to x's dtype."""
    mark = bare_mark(module)
    if mark is None or type(mark.spec) is not NormSpec or (not is_rounded and _is_widened(mark.spec, x)):
        return None
    return _read(module, mark.spec, x)


def fusable_rms(module: nn.Module, x: Activation) -> Norm | None:
    """For q and k, which attention rounds."""
    found = fusable(module, x, is_rounded=True)
    return None if found is None or found.centered else found


class PendingNorm(Quantizable):
    """`norm(x) * (1 + scale) + shift`. It adds up an x that is pending, for those who use that next."""

    def __init__(
        self, found: Norm, x: Any, scale: Modulation | None = None, shift: Modulation | None = None
    ) -> None:
        self._norm, self._x, self._scale, self._shift = found, x, scale, shift
        self.shape, self.like = x.shape, like(x)
        self.rounds_first = False

    def _has_update(self) -> bool:
        return isinstance(self._x, PendingResidual) and self._x.update is not None

    def value(self) -> Tensor:
        if self._x is not None:
            self.like, self._x = self._run(), None
        return self.like

    def release(self) -> None:
        del self.like

    def plus(self, residual: Tensor) -> Tensor | None:
        """`residual + self`, for a norm with no shift of its own. None if the caller has to add."""
        weight, bias, eps, centered = self._norm
        if (
            self._x is None
            or bias is not None
            or residual.shape != self.shape
            or not are_alike(self.like, residual)
        ):
            return None
        x, self._x = value(self._x), None
        scale = x.new_zeros(x.shape[-1]) if self._scale is None else self._scale.values
        return norms.adaln_op(x, scale, None, residual, None, weight, eps, centered)

    def _terms(self, scale: Modulation, shift: Modulation) -> list[Tensor | None]:
        is_paired = (scale.table is None) == (shift.table is None)
        return [*scale[:2], *shift[:2]] if is_paired else with_tables(self.like, scale, shift)

    def _run(self) -> Tensor:
        x, scale, shift, (weight, bias, eps, centered) = self._x, self._scale, self._shift, self._norm
        if scale is not None and shift is not None and self._has_update():
            terms = with_tables(x.like, x.gate, scale, shift)
            out, total = norms.add_adaln(x.update, x.like, *terms, weight, eps, centered)
        elif scale is not None and shift is not None:
            return norms.adaln_op(value(x), *self._terms(scale, shift), weight, eps, centered)
        elif centered:
            return norms.layernorm_op(value(x), weight, bias, eps)
        elif self._has_update() and x.gate is None:
            out, total = norms.add_rmsnorm_op(x.update, x.like, weight, eps, self.rounds_first)
        else:
            return norms.rmsnorm_op(value(x), weight, eps, self.rounds_first)
        x.settle(total, is_private=True)
        return out

    def quantized(self, format: Format) -> Quantized | None:
        x, dtype, (weight, _, eps, centered) = self._x, self.like.dtype, self._norm
        if x is None or (centered if self._scale is None else self._has_update()):
            return None
        if self._scale is not None and self._shift is not None:
            terms = self._terms(self._scale, self._shift)
            return Quantized(format, dtype, *format.adaln(value(x), *terms, weight, eps, centered))
        if not self._has_update() or x.gate is not None:
            return Quantized(format, dtype, *format.rmsnorm(value(x), weight, eps))
        *rows, total = format.add_rmsnorm(x.update, x.like, weight, eps)
        x.settle(total, is_private=True)
        return Quantized(format, dtype, *rows)


def _input(x: Activation) -> Activation:
    return x if isinstance(x, PendingResidual) else value(x)


def promoted_rmsnorm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if weight.dtype == x.dtype or x.dtype == torch.float32:
        return norms.rmsnorm_op(x, weight, eps)
    return weight * norms.rmsnorm_op(x, None, eps)


def norm(module: Any, x: Any = None, /, **keywords: Any) -> Any:
    """The patch of every norm with a `NormSpec`."""
    if keywords:
        return RUN_STOCK
    spec, x = mark_of(module).spec, _input(x)
    found = _read(module, spec, x)
    if found is not None and _is_widened(spec, x):
        return PendingWide(PendingNorm(found, x), lambda: mark_of(module).stock(module, value(x)))
    if found is not None:
        pending = PendingNorm(found, x)
        pending.rounds_first = spec.promotes and rules.rounds_as_stock()
        return pending
    weight = module.weight
    if (
        not (spec.promotes or spec.unit_offset)
        or not are_beside(like(x), weight)
        or weight.shape != x.shape[-1:]
    ):
        return RUN_STOCK
    eps = getattr(module, spec.eps)
    if spec.promotes:
        return promoted_rmsnorm(value(x), weight, eps)
    zeros = torch.zeros_like(weight)
    if not are_alike(like(x), weight):
        return norms.adaln_op(value(x), weight, None, zeros, None, None, eps, False)
    return PendingNorm(Norm(None, None, eps, False), x, Modulation(weight, zeros), Modulation(zeros, zeros))


def add_normed(x: Activation, module: nn.Module, update: Activation) -> Activation:
    """`x + module(update)`."""
    normed = call(module, update)
    total = normed.plus(value(x)) if isinstance(normed, PendingNorm) else None
    return add(x, normed) if total is None else total


def norm_modulate(module: nn.Module, x: Activation, scale: Modulation, shift: Modulation) -> Activation:
    """`module(x) * (1 + scale) + shift`."""
    x = _input(x)
    found = fusable(module, x, is_rounded=True)
    if found is None or found.bias is not None or not fits(like(x), scale) or not fits(like(x), shift):
        return _modulated(module, value(x), scale, shift)
    fused = PendingNorm(found, x, scale, shift)
    if scale.in_fp32 or not _is_widened(mark_of(module).spec, x):
        return fused
    return PendingWide(fused, lambda: _modulated(module, value(x), scale, shift))


def norm_modulate_each(
    module: nn.Module, x: Activation, *terms: tuple[Modulation, Modulation]
) -> list[Activation]:
    """One call of the norm, with each scale and shift. Our kernel repeats it; a hook must see it once."""
    if bare_mark(module) is not None:
        return [norm_modulate(module, x, scale, shift) for scale, shift in terms]
    normed = module(value(x))
    return [normed * (1 + summed(scale)) + summed(shift) for scale, shift in terms]


def _modulated(module: nn.Module, x: Tensor, scale: Modulation, shift: Modulation) -> Tensor:
    if scale.in_fp32:
        return (module(x.float()) * (1 + summed(scale)) + summed(shift)).type_as(x)
    return module(x) * (1 + summed(scale)) + summed(shift)
