"""The activations of an MLP, plain or gated, in the GEMM before them where that is ours."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn

from ..dispatch import rules
from ..ops import activations, gemm
from ..ops.activations import ACTIVATIONS, GELU, GELU_TANH, SILU
from ..patching.guards import are_beside, has_hooks, is_plain_tensor, needs_gradients, runs_stock
from ..patching.linears import Linear
from ..patching.marks import mark_of
from ..patching.pending import Activation, like, value
from .gemm import (
    are_trained,
    by_pytorch,
    lora_operands,
    operand,
    parameters_of,
    quantized_operands,
    read,
    rows_of,
    supports,
)
from .linear import PendingLinear, activated, linear
from .quantized import Quantized
from .training import Recomputable, with_gradients


def activation_of(module: Any) -> int | None:
    """Of a module that runs its stock code: one of those that `guards` vets."""
    name = type(module).__name__
    if name == "GELU":
        return GELU_TANH if module.approximate == "tanh" else GELU
    if name == "GELUActivation":
        return GELU if module.act is torch._C._nn.gelu else None
    if name == "GELUTanh":
        act = module.act
        is_stock = type(act) is functools.partial and (act.func, act.args) == (torch._C._nn.gelu, ())
        return GELU_TANH if is_stock and act.keywords == {"approximate": "tanh"} else None
    return SILU if name in ("SiLU", "SiLUActivation") else None


def _activation(function: Any) -> int | None:
    if isinstance(function, str):
        return ACTIVATIONS.index(function)
    return activation_of(function) if runs_stock(function) else None


def activate(function: Any, x: Activation) -> Activation:
    """`function` is a module, or a name that `linear` takes."""
    activation = _activation(function)
    if activation is None:
        return function(value(x))
    if isinstance(x, PendingLinear) and x.is_open():
        x.activation = activation
        return x
    return activated(value(x), activation)


def swiglu(gates: Tensor, ups: Tensor) -> Tensor:
    return activations.swiglu_op(gates, ups, rules.rounds_as_stock())


def _rounding_swiglu(gates: Tensor, ups: Tensor) -> Tensor:
    """Also when backward computes it again, with gradients off."""
    return activations.swiglu_op(gates, ups, True)


def _glu(x: Any, layers: list[Linear], activation: int) -> Tensor:
    rest = (activation, *lora_operands(x, layers))
    if isinstance(x, Quantized):
        return x.format.linear_glu(*quantized_operands(x, layers), *rest, x.dtype == torch.float16)
    return gemm.linear_glu(x, *parameters_of(layers), *rest)


def glu(owner: nn.Module, gate: Any, up: Any, function: Any, x: Activation) -> Activation:
    """`function(gate(x)) * up(x)`, with a `function` as `activate` takes it."""
    activation, first, second = _activation(function), read(gate, x), read(up, x)
    if activation is None or first is None or second is None:
        x = value(x)
        if activation != SILU:
            return value(activate(function, gate(x))) * up(x)
        gates, ups = gate(x), up(x)
    elif are_trained((first, second)):
        gates, ups = with_gradients(x, (first, second))
    else:
        x, is_ours = operand(mark_of(owner).precision.gemm, x, [first, second])
        # Two widened weights at once would be more than stock holds, unless the activations are larger still.
        if is_ours and (isinstance(x, Quantized) or first.compute_dtype is None or rows_of(x) >= x.shape[-1]):
            return _glu(x, [first, second], activation)
        gates, ups = by_pytorch(x, first), by_pytorch(x, second)
    if activation != SILU or not are_beside(gates, ups):
        return value(activate(function, gates)) * ups
    if gates.dtype != ups.dtype:
        dtype = torch.promote_types(gates.dtype, ups.dtype)
        gates, ups = gates.to(dtype), ups.to(dtype)
    is_trained = needs_gradients(gates, ups) and not torch.compiler.is_compiling()
    return Recomputable(_rounding_swiglu, gates, ups) if is_trained else swiglu(gates, ups)


def holds_hidden_whole(layers: list[nn.Module], x: Activation) -> bool:
    """Whether the gate, up and down layers of a GLU may take all of x at once, where stock goes in tiles.

    Our GEMM stores only their product. PyTorch's would store both factors too.
    """
    gate, up = [read(each, x) for each in layers[:2]]
    if gate is None or up is None or has_hooks(layers[2]) or "forward" in vars(layers[2]):
        return False
    return rules.takes_our_gemm(like(x), rows_of(x), 2 * len(gate.weight), True) and supports(
        like(x), [gate, up]
    )


def geglu(owner: nn.Module, layer: nn.Module, x: Activation) -> Tensor:
    """The first half of `layer(x)` times the GELU of the second."""
    found = read(layer, x)
    if found is not None and mark_of(owner).precision.gemm is None:
        x, is_ours = operand(None, x, [found], has_epilogue=True)
        if is_ours and found.weight.shape[0] % 16 == 0:  # each half is a layer to the kernel
            return _glu(x, found.split([len(found.weight) // 2] * 2)[::-1], GELU)
    both = value(linear(owner, layer, x))
    if is_plain_tensor(both):
        return activations.geglu_op(both, False)
    up, gate = both.chunk(2, dim=-1)
    return up * activations.activate(gate, GELU)
