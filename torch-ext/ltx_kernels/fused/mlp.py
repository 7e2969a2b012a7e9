"""The activations of an MLP, plain or gated, in the GEMM before them where that is ours."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..dispatch.rules import Precision
from ..ops import activations, fp8, gemm
from ..ops.activations import ACTIVATIONS, GELU, GELU_TANH, SILU
from ..patching.guards import are_beside, is_plain_tensor, plain_parameters, runs_stock
from ..patching.marks import mark_of
from ..patching.pending import Activation, value
from .linear import PendingLinear, activated, fp8_operands, linear, operand
from .quantized import Quantized


def activation_of(module: Any) -> int | None:
    """Of a module that runs its stock code: one of those that `guards` vets."""
    name = type(module).__name__
    if name == "GELU":
        return GELU_TANH if module.approximate == "tanh" else GELU
    if name == "GELUActivation":
        return GELU if module.act is torch._C._nn.gelu else None
    return SILU if name in ("SiLU", "SiLUActivation") else None


def activate(function: Any, x: Activation) -> Activation:
    """`function` is a module, or a name that `linear` takes."""
    if isinstance(function, str):
        activation: int | None = ACTIVATIONS.index(function)
    else:
        activation = activation_of(function) if runs_stock(function) else None
    if activation is None:
        return function(value(x))
    if isinstance(x, PendingLinear) and x.is_open():
        x.activation = activation
        return x
    return activated(value(x), activation)


def glu(owner: nn.Module, gate: nn.Module, up: nn.Module, function: nn.Module, x: Activation) -> Tensor:
    """`function(gate(x)) * up(x)`."""
    activation = activation_of(function) if runs_stock(function) else None
    first, second = plain_parameters(gate, nn.Linear), plain_parameters(up, nn.Linear)
    if activation is not None and first is not None and second is not None:
        x, is_ours = operand(mark_of(owner).precision, x, [first, second])
        if isinstance(x, Quantized):
            operands = fp8_operands(x, [gate, up], [first, second])
            return fp8.linear_glu_fp8(*operands, activation, x.dtype == torch.float16)
        if is_ours:
            return gemm.linear_glu(x, *first, *second, activation)
    x = value(x)
    if activation != SILU:
        return function(gate(x)) * up(x)
    gates, ups = gate(x), up(x)
    if not are_beside(gates, ups):
        return function(gates) * ups
    if gates.dtype != ups.dtype:
        dtype = torch.promote_types(gates.dtype, ups.dtype)
        gates, ups = gates.to(dtype), ups.to(dtype)
    return activations.swiglu_op(gates, ups)


def geglu(owner: nn.Module, layer: nn.Module, x: Activation) -> Tensor:
    """The first half of `layer(x)` times the GELU of the second."""
    parameters = plain_parameters(layer, nn.Linear)
    if parameters is not None and mark_of(owner).precision is Precision.NATIVE:
        weight, bias = parameters
        x, is_ours = operand(Precision.NATIVE, x, [parameters])
        if is_ours and weight.shape[0] % 16 == 0:  # each half is a layer to the kernel
            up, gate = weight.chunk(2)
            up_bias, gate_bias = (None, None) if bias is None else bias.chunk(2)
            return gemm.linear_glu(x, gate, gate_bias, up, up_bias, GELU)
    both = value(linear(owner, layer, x))
    if is_plain_tensor(both):
        return activations.geglu_op(both, False)
    up, gate = both.chunk(2, dim=-1)
    return up * activations.activate(gate, GELU)
