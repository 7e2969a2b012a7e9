"""The gradients of the row ops, derived by hand.

Bit i of `wanted` asks for the gradient of the op's parameter i. One that is not asked for is empty.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .norms import _plus


def _times(values: Tensor, factor: Tensor | None) -> Tensor:
    return values if factor is None else values * factor.float()


def _sums(
    like: Tensor, wanted: int, terms: Sequence[tuple[Tensor | None, Callable[[], Tensor]]]
) -> list[Tensor]:
    """Each parameter's term, summed over the rows that share the parameter."""
    return [
        term().sum_to_size(parameter.shape).to(parameter.dtype, copy=True)
        if parameter is not None and wanted >> index & 1
        else like.new_empty(0)
        for index, (parameter, term) in enumerate(terms)
    ]


def _through_norm(grad: Tensor, x: Tensor, eps: float, centered: bool) -> tuple[Tensor, Tensor]:
    """From the gradient of `norm(x)` to that of x. Also returns `norm(x)`."""
    values = x.float()
    if centered:
        values = values - values.mean(-1, keepdim=True)
    inverse_rms = torch.rsqrt(values.square().mean(-1, keepdim=True) + eps)
    normed = values * inverse_rms
    rest = grad - grad.mean(-1, keepdim=True) if centered else grad
    return (rest - normed * (grad * normed).mean(-1, keepdim=True)) * inverse_rms, normed


def norm_backward(
    grad: Tensor,
    grad_sum: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    wanted: int,
) -> tuple[Tensor, ...]:
    """Of x, the weight and the bias. After a residual, x is the sum, which has a gradient of its own."""
    wide = grad.float()
    grad_x, normed = _through_norm(_times(wide, weight), x, eps, centered)
    terms = [(weight, lambda: wide * normed), (bias, lambda: wide)]
    return (_plus(grad_x, grad_sum).to(grad.dtype), *_sums(grad, wanted, terms))


def adaln_backward(
    grad: Tensor,
    grad_sum: Tensor | None,
    x: Tensor,
    update: Tensor | None,
    gate: Tensor | None,
    gate_table: Tensor | None,
    scale: Tensor,
    scale_table: Tensor | None,
    shift: Tensor,
    shift_table: Tensor | None,
    weight: Tensor | None,
    eps: float,
    centered: bool,
    wanted: int,
) -> tuple[Tensor, ...]:
    """Of the gated update, x and the seven parameters. Only the gate's gradient needs the update."""
    wide = grad.float()
    gained = wide * (1 + _plus(scale, scale_table))
    grad_x, normed = _through_norm(_times(gained, weight), x, eps, centered)
    grad_x = _plus(grad_x, grad_sum)
    terms = [
        *((each, lambda: _times(grad_x, update)) for each in (gate, gate_table)),
        *((each, lambda: _times(wide, weight) * normed) for each in (scale, scale_table)),
        *((each, lambda: wide) for each in (shift, shift_table)),
        (weight, lambda: gained * normed),
    ]
    grad_update = grad.new_empty(0) if gate is None else (grad_x * _plus(gate, gate_table)).to(grad.dtype)
    return (grad_update, grad_x.to(grad.dtype), *_sums(grad, wanted, terms))


def gated_add_backward(
    grad: Tensor, update: Tensor | None, gate: Tensor, gate_table: Tensor, wanted: int
) -> tuple[Tensor, ...]:
    """Of the update, the gate and its table. The residual's is `grad`."""
    wide = grad.float()
    terms = [(each, lambda: _times(wide, update)) for each in (gate, gate_table)]
    return ((wide * _plus(gate, gate_table)).to(grad.dtype), *_sums(grad, wanted, terms))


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


def gelu_backward(grad: Tensor, x: Tensor, tanh: bool) -> Tensor:
    return (grad * _gelu(x, tanh)[1]).to(grad.dtype)


def geglu_backward(grad: Tensor, x: Tensor, tanh: bool) -> Tensor:
    factor, gate = x.chunk(2, dim=-1)
    value, slope = _gelu(gate, tanh)
    return torch.cat([grad * value, grad * (slope * factor)], dim=-1).to(grad.dtype)


def silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    return (grad * _silu(x)[1]).to(grad.dtype)


def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    value, slope = _silu(gate)
    return (grad * (slope * up)).to(grad.dtype), (grad * value).to(grad.dtype)


def rope_backward(grad: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """The transpose: each element takes its partner's sine, so the tables need not repeat their values."""
    if interleaved and cos.shape[-1] != grad.shape[-1]:
        cos, sin = cos.repeat_interleave(2, dim=-1), sin.repeat_interleave(2, dim=-1)
    wide = grad.float()
    pairs, axis = ((-1, 2), -1) if interleaved else ((2, -1), -2)
    first, second = (wide * sin).unflatten(-1, pairs).unbind(axis)
    return (wide * cos + torch.stack([second, -first], dim=axis).flatten(-2)).to(grad.dtype)


def rope_qk_backward(
    grad_q: Tensor, grad_k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
) -> tuple[Tensor, Tensor]:
    return rope_backward(grad_q, cos, sin, interleaved), rope_backward(grad_k, cos, sin, interleaved)
