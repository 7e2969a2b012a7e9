"""The activations of an MLP, plain or gated, in the GEMM before them where that is ours."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..ops import activations, gemm
from ..ops.activations import ACTIVATIONS, GELU, GELU_TANH, SILU
from ..patching.guards import are_beside, is_plain_tensor, runs_stock
from ..patching.linears import Adapter, Linear
from ..patching.marks import mark_of
from ..patching.pending import Activation, value
from .gemm import by_pytorch, lora_operands, operand, parameters_of, quantized_operands, read, rows_of
from .linear import PendingLinear, activated, linear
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


def _glu(x: Any, layers: list[Linear], activation: int) -> Tensor:
    rest = (activation, *lora_operands(x, layers))
    if isinstance(x, Quantized):
        return x.format.linear_glu(*quantized_operands(x, layers), *rest, x.dtype == torch.float16)
    return gemm.linear_glu(x, *parameters_of(layers), *rest)


def glu(owner: nn.Module, gate: nn.Module, up: nn.Module, function: nn.Module, x: Activation) -> Tensor:
    """`function(gate(x)) * up(x)`."""
    activation = activation_of(function) if runs_stock(function) else None
    first, second = read(gate, x), read(up, x)
    if activation is None or first is None or second is None:
        x = value(x)
        if activation != SILU:
            return function(gate(x)) * up(x)
        gates, ups = gate(x), up(x)
    else:
        x, is_ours = operand(mark_of(owner).precision.gemm, x, [first, second])
        # Two widened weights at once would be more than stock holds, unless the activations are larger still.
        if is_ours and (isinstance(x, Quantized) or first.compute_dtype is None or rows_of(x) >= x.shape[-1]):
            return _glu(x, [first, second], activation)
        gates, ups = by_pytorch(x, first), by_pytorch(x, second)
    if activation != SILU or not are_beside(gates, ups):
        return function(gates) * ups
    if gates.dtype != ups.dtype:
        dtype = torch.promote_types(gates.dtype, ups.dtype)
        gates, ups = gates.to(dtype), ups.to(dtype)
    return activations.swiglu_op(gates, ups)


def _halves(layer: Linear) -> list[Linear]:
    """Of the outputs, the second first."""
    weight, bias, base, compute_dtype, adapters = layer
    weights, biases = weight.chunk(2), (None, None) if bias is None else bias.chunk(2)
    return [
        Linear(
            weights[half],
            biases[half],
            base,
            compute_dtype,
            adapters and [Adapter(down, up.chunk(2)[half], scale) for down, up, scale in adapters],
        )
        for half in (1, 0)
    ]


def geglu(owner: nn.Module, layer: nn.Module, x: Activation) -> Tensor:
    """The first half of `layer(x)` times the GELU of the second."""
    found = read(layer, x)
    if found is not None and mark_of(owner).precision.gemm is None:
        x, is_ours = operand(None, x, [found], has_epilogue=True)
        if is_ours and found.weight.shape[0] % 16 == 0:  # each half is a layer to the kernel
            return _glu(x, _halves(found), GELU)
    both = value(linear(owner, layer, x))
    if is_plain_tensor(both):
        return activations.geglu_op(both, False)
    up, gate = both.chunk(2, dim=-1)
    return up * activations.activate(gate, GELU)
