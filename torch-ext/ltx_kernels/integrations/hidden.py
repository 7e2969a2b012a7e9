"""The hidden states between a block's branches, and the norm that leads into each."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor, nn

from ..ops.fp8 import adaln_fp8
from ..ops.unchecked import adaln, add_adaln, gated_add
from .fp8 import Quantized
from .norms import fusable_norm
from .plain import are_alike
from .products import call_or_quantize, project_onto


class Modulation(NamedTuple):
    """A scale, shift or gate that the kernels make as `values + table`, so the sum is never stored."""

    values: Tensor
    table: Tensor

    def value(self) -> Tensor:
        return self.table + self.values


class Hidden(NamedTuple):
    """`residual + gate * update`, left for the next norm to add up on its way."""

    residual: Tensor
    update: Tensor | None = None
    gate: Modulation | None = None

    def is_uniform(self) -> bool:
        return are_alike(self.residual, self.update, *(self.gate or ())) and (
            self.update is None or self.update.shape == self.residual.shape
        )

    def value(self) -> Tensor:
        if self.update is None:
            return self.residual
        if self.gate is None:
            return self.residual + self.update
        if self.is_uniform():
            return gated_add(self.update, self.residual, *self.gate)
        return self.residual + self.update * self.gate.value()


def add_projection(
    residual: Tensor, layer: nn.Module, x: Tensor | Quantized, gate: Modulation | None, fp8: bool
) -> Hidden:
    total = project_onto(residual, layer, x, fp8, *(gate or ()))
    return Hidden(residual, call_or_quantize(layer, x, fp8), gate) if total is None else Hidden(total)


def modulations(embedding: Tensor, table: Tensor) -> list[Modulation]:
    """From `[B, 1 or S, n or 1, D]` and `[n, D]`, as views."""
    rows = table.to(embedding.device).unbind()
    values = embedding.expand(-1, -1, len(rows), -1).unbind(2)
    return [Modulation(*pair) for pair in zip(values, rows)]


def norm_and_modulate(
    module: nn.Module, hidden: Hidden, scale: Modulation, shift: Modulation, may_quantize: bool = False
) -> tuple[Tensor | Quantized, Tensor]:
    """Returns the modulated norm of the hidden states, and the hidden states."""
    x = hidden.residual
    norm = fusable_norm(module, x)
    if norm is None or not hidden.is_uniform() or not are_alike(x, *scale, *shift):
        x = hidden.value()
        return module(x) * (1 + scale.value()) + shift.value(), x
    if hidden.update is None:
        if may_quantize and not norm.centered:
            return Quantized(x.dtype, *adaln_fp8(x, *scale, *shift, norm.weight, norm.eps)), x
        return adaln(x, *scale, *shift, *norm), x
    return add_adaln(hidden.update, x, *(hidden.gate or (None, None)), *scale, *shift, *norm)
