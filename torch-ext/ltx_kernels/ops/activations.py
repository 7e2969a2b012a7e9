"""Activations and gated activations."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..dispatch.limits import has_whole_vectors
from . import checks
from .registration import Backward, backward_op, like_first, like_first_two, op

# The GEMMs take an index into this.
ACTIVATIONS = (None, "gelu", "gelu_tanh", "silu")
NO_ACTIVATION, GELU, GELU_TANH, SILU = range(4)


def _is_tanh(approximate: str) -> bool:
    checks.one_of("approximate", approximate, ("none", "tanh"))
    return approximate == "tanh"


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """As `torch.nn.functional.gelu`; `approximate` is "none" or "tanh"."""
    checks.floating("x", x)
    return gelu_op(x, _is_tanh(approximate))


def geglu(x: Tensor, approximate: str = "none") -> Tensor:
    """`[..., 2H] -> [..., H]`: the first half times the GELU of the second, as in diffusers."""
    checks.floating("x", x, min_dims=1)
    if x.shape[-1] % 2:
        raise ValueError(f"x must have an even last dimension, got shape {tuple(x.shape)}")
    return geglu_op(x, _is_tanh(approximate))


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, for two tensors of one shape and dtype."""
    checks.floating("gate", gate)
    checks.twin("up", up, gate)
    return swiglu_op(gate, up)


def activate(values: Tensor, activation: int) -> Tensor:
    """Not through `torch.nn.functional`, whose functions a user may have replaced."""
    if activation in (GELU, GELU_TANH):
        return torch.ops.aten.gelu(values, approximate="tanh" if activation == GELU_TANH else "none")
    return torch.ops.aten.silu(values) if activation == SILU else values


def _sigmoid_gate(x: Tensor, z: Tensor, z_slope: Tensor | float) -> tuple[Tensor, Tensor]:
    """`x * sigmoid(z)` and its slope."""
    sigmoid = z.sigmoid()
    value = x * sigmoid
    return value, sigmoid + value * (1 - sigmoid) * z_slope


def _silu(x: Tensor) -> tuple[Tensor, Tensor]:
    x = x.float()
    return _sigmoid_gate(x, x, 1.0)


def _gelu(x: Tensor, tanh: bool) -> tuple[Tensor, Tensor]:
    x = x.float()
    if tanh:
        linear = 2 * math.sqrt(2 / math.pi)
        cubic = 0.044715 * x.square().clamp(max=1e4)  # long saturated there; infinity times zero is NaN
        return _sigmoid_gate(x, linear * x * (1 + cubic), linear * (1 + 3 * cubic))
    below = torch.erfc(-x / math.sqrt(2)) / 2
    return x * below, below + x * torch.exp(-x.square() / 2) / math.sqrt(2 * math.pi)


@backward_op()
def gelu_backward(grad: Tensor, x: Tensor, tanh: bool) -> Tensor:
    return (grad * _gelu(x, tanh)[1]).to(grad.dtype)


@backward_op(lambda grad, x, tanh: like_first(x))
def geglu_backward(grad: Tensor, x: Tensor, tanh: bool) -> Tensor:
    factor, gate = x.chunk(2, dim=-1)
    value, slope = _gelu(gate, tanh)
    return torch.cat([grad * value, grad * (slope * factor)], dim=-1).to(grad.dtype)


@backward_op()
def silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    return (grad * _silu(x)[1]).to(grad.dtype)


@backward_op(like_first_two)
def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    value, slope = _silu(gate)
    return (grad * (slope * up)).to(grad.dtype), (grad * value).to(grad.dtype)


@op(gradient=lambda out, x, tanh: Backward(gelu_backward, (x,), (tanh,)) if has_whole_vectors(x) else None)
def gelu_op(x: Tensor, tanh: bool) -> Tensor:
    return activate(x.float(), GELU_TANH if tanh else GELU).to(x.dtype)


@op(
    lambda x, tanh: x.new_empty((*x.shape[:-1], x.shape[-1] // 2)),
    gradient=lambda out, x, tanh: (
        Backward(geglu_backward, (x,), (tanh,)) if has_whole_vectors(x, 2) else None
    ),
)
def geglu_op(x: Tensor, tanh: bool) -> Tensor:
    checks.require(x.dim() > 0 and x.shape[-1] % 2 == 0, "x", "have an even last dimension")
    half = x.shape[-1] // 2
    return (x[..., :half].float() * activate(x[..., half:].float(), GELU_TANH if tanh else GELU)).to(x.dtype)


@op(gradient=lambda out, x: Backward(silu_backward, (x,)) if has_whole_vectors(x) else None)
def silu(x: Tensor) -> Tensor:
    return activate(x.float(), SILU).to(x.dtype)


def _swiglu_gradient(out: Tensor, gate: Tensor, up: Tensor, *_: bool) -> Backward | None:
    return (
        Backward(swiglu_backward, (gate, up)) if has_whole_vectors(gate) and up.shape == gate.shape else None
    )


@op(gradient=_swiglu_gradient)
def swiglu_op(gate: Tensor, up: Tensor, rounds_first: bool = False) -> Tensor:
    """With `rounds_first`, also before the product."""
    checks.same_dtype("up", up, gate)
    return (activate(gate if rounds_first else gate.float(), SILU).float() * up.float()).to(gate.dtype)
