"""The residual stream: a branch is added by the GEMM that ends it, or else by the next norm."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops.norms import gated_add
from ..patching.guards import are_alike, are_beside
from ..patching.pending import Activation, Pending, like, value
from .linear import PendingLinear


class Modulation(NamedTuple):
    """A scale, shift or gate that the kernels make as `values + table`, so the sum is never stored."""

    values: Tensor
    table: Tensor | None = None
    in_fp32: bool = False  # the model applies it in fp32, and rounds the result to the hidden states' dtype


def modulations(embedding: Tensor, table: Tensor, in_fp32: bool = False) -> list[Modulation]:
    """From `[B, 1 or S, n * D]` or `[B, 1 or S, n or 1, D]`, and `[n, D]`, as views."""
    rows = table.to(embedding.device).unbind()
    parts = embedding.reshape(*embedding.shape[:2], -1, table.shape[-1]).expand(-1, -1, len(rows), -1)
    return [Modulation(values, row, in_fp32) for values, row in zip(parts.unbind(2), rows)]


def per_sample(*vectors: Tensor) -> list[Modulation]:
    """From `[B, D]` vectors."""
    return [Modulation(vector.unsqueeze(1)) for vector in vectors]


def summed(modulation: Modulation) -> Tensor:
    values = modulation.values.float() if modulation.in_fp32 else modulation.values
    return values if modulation.table is None else modulation.table + values


def fits(x: Tensor, modulation: Modulation) -> bool:
    """Whether a kernel, whose result has x's shape and dtype, gives what the model does."""
    values, table, in_fp32 = modulation
    is_uniform = are_beside(x, values, table) if in_fp32 else are_alike(x, values, table)
    if not is_uniform or values.dim() != x.dim():
        return False
    if x.dim() != 3:
        return values.shape[1:] == (*[1] * (x.dim() - 2), x.shape[-1]) and len(values) in (1, len(x))
    (samples, tokens, width), sizes = values.shape, x.shape
    return (samples == 1 or samples == sizes[0]) and (tokens == 1 or tokens == sizes[1]) and width == sizes[2]


def with_tables(x: Tensor, *terms: Modulation | None) -> list[Tensor | None]:
    """Each one's values and table. The kernels that add a residual want a table, if only of zeros."""
    zeros, operands = None, []
    for term in terms:
        values, table = (None, None) if term is None else term[:2]
        if values is not None and table is None:
            table = zeros = x.new_zeros(x.shape[-1]) if zeros is None else zeros
        operands += [values, table]
    return operands


class PendingResidual(Pending):
    """`residual + gate * update`."""

    def __init__(self, residual: Tensor, update: Tensor | None, gate: Modulation | None) -> None:
        self.like, self.update, self.gate, self.shape = residual, update, gate, residual.shape
        self.is_private = False  # a norm's kernel has made the sum, and no module has seen it

    def settle(self, total: Tensor, is_private: bool = False) -> None:
        self.like, self.update, self.gate, self.is_private = total, None, None, is_private

    def value(self) -> Tensor:
        residual, update, gate = self.like, self.update, self.gate
        if update is not None and gate is None:
            self.settle(residual + update)
        elif update is not None and gate is not None and are_alike(residual, gate.values, gate.table):
            self.settle(gated_add(update, residual, *with_tables(residual, gate)))
        elif update is not None and gate is not None:
            self.settle(torch.addcmul(residual, update, summed(gate)).to(residual.dtype))
        return self.like

    def release(self) -> None:
        del self.like


def handed_over(x: Activation) -> Activation:
    """x in a holder that a callee can `release`, while its callers' variables still refer to it."""
    return x if isinstance(x, Pending) else PendingResidual(x, None, None)


def add(
    x: Activation, update: Activation, gate: Modulation | None = None, *, is_last_use: bool = False
) -> Any:
    """`x + gate * update`. With `is_last_use`, nothing reads x later, so a GEMM may accumulate into it."""
    if isinstance(update, PendingLinear) and update.is_open() and (gate is None or fits(like(x), gate)):
        terms = (None, None) if gate is None else gate[:2]
        total = update.onto(x, terms, lambda: is_last_use and isinstance(x, PendingResidual) and x.is_private)
        if total is not None:
            return total
    update, residual = value(update), value(x)
    if gate is None and update.dtype != residual.dtype:  # as under autocast
        update = update.to(residual.dtype) if residual.element_size() > update.element_size() else update
    if (
        are_alike(residual, update)
        and update.shape == residual.shape
        and (gate is None or fits(residual, gate))
    ):
        return PendingResidual(residual, update, gate)
    if gate is None:
        return residual + update
    total = residual + update * summed(gate)
    return total.type_as(residual) if gate.in_fp32 else total


def constant_gate(x: Tensor, factor: float) -> Modulation:
    """For `[B, S, D]` outputs like x. Its first term is exact in bf16, and its second is the rest."""
    mantissa, exponent = math.frexp(factor)
    leading, width = math.ldexp(round(mantissa * 2**8), exponent - 8), x.shape[-1]
    return Modulation(x.new_full((1, 1, width), leading), x.new_full((width,), factor - leading))


def add_scaled(x: Activation, update: Activation, factor: float, *, is_last_use: bool = False) -> Any:
    """`x + factor * update`."""
    if factor == 1:
        return add(x, update, is_last_use=is_last_use)
    if isinstance(factor, (int, float)) and len(x.shape) == 3 and are_alike(like(x), like(update)):
        return add(x, update, constant_gate(like(x), factor))
    return value(x) + value(update) * factor
