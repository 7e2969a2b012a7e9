from __future__ import annotations

import torch
from torch import Tensor


def normalize(x: Tensor, weight: Tensor | None, eps: float, centered: bool = False) -> Tensor:
    """In fp32, not yet rounded."""
    values = x.float()
    if centered:
        values = values - values.mean(-1, keepdim=True)
    values = values * torch.rsqrt(values.square().mean(-1, keepdim=True) + eps)
    return values if weight is None else values * weight.float()


def _plus(values: Tensor, extra: Tensor | None) -> Tensor:
    return values.float() if extra is None else values.float() + extra.float()


def gate_and_add(
    values: Tensor, gate: Tensor | None, gate_table: Tensor | None, residual: Tensor | None
) -> Tensor:
    """In fp32, not yet rounded."""
    return _plus(values if gate is None else values.float() * _plus(gate, gate_table), residual)


def gated_add(x: Tensor, residual: Tensor, gate: Tensor | None, gate_table: Tensor | None) -> Tensor:
    return gate_and_add(x, gate, gate_table, residual).to(x.dtype)


def rmsnorm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return normalize(x, weight, eps).to(x.dtype)


def add_rmsnorm(x: Tensor, residual: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    total = gated_add(x, residual, None, None)
    return rmsnorm(total, weight, eps), total


def layernorm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return _plus(normalize(x, weight, eps, centered=True), bias).to(x.dtype)


def adaln(
    x: Tensor,
    scale: Tensor,
    scale_table: Tensor | None,
    shift: Tensor,
    shift_table: Tensor | None,
    weight: Tensor | None,
    eps: float,
    centered: bool,
) -> Tensor:
    values = normalize(x, weight, eps, centered)
    return (values * (1 + _plus(scale, scale_table)) + _plus(shift, shift_table)).to(x.dtype)


def add_adaln(
    x: Tensor,
    residual: Tensor,
    gate: Tensor | None,
    gate_table: Tensor | None,
    scale: Tensor,
    scale_table: Tensor | None,
    shift: Tensor,
    shift_table: Tensor | None,
    weight: Tensor | None,
    eps: float,
    centered: bool,
) -> tuple[Tensor, Tensor]:
    total = gated_add(x, residual, gate, gate_table)
    return adaln(total, scale, scale_table, shift, shift_table, weight, eps, centered), total
