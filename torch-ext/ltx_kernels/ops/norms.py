"""Norms over the last dimension, and the residual adds and modulation around them.

Results have x's dtype. Weights, biases, scales and shifts may have any supported dtype. In a backward op,
bit i of `wanted` asks for the gradient of parameter i; one that is not asked for is empty.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..dispatch import limits
from . import checks
from .registration import Backward, backward_op, like_first, like_first_two, op


def _check_norm(x: Tensor, weight: Tensor | None, eps: float) -> float:
    checks.floating("x", x, min_dims=1)
    checks.one_row("weight", weight, x)
    return checks.epsilon(eps)


def rmsnorm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """`x / sqrt(mean(x^2) + eps) * weight`."""
    eps = _check_norm(x, weight, eps)
    return rmsnorm_op(x, weight, eps)


def add_rmsnorm(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """`(rmsnorm(x + residual), x + residual)`; residual has x's shape and dtype."""
    eps = _check_norm(x, weight, eps)
    checks.twin("residual", residual, x)
    return add_rmsnorm_op(x, residual, weight, eps)


def layernorm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`."""
    eps = _check_norm(x, weight, eps)
    checks.one_row("bias", bias, x)
    return layernorm_op(x, weight, bias, eps)


def adaln(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    norm: str = "rms",
) -> Tensor:
    """`norm(x) * weight * (1 + scale) + shift`, where `norm` is "rms" or "layer".

    Scale and shift broadcast to x: `[B, 1, D]` per sample, `[B, S, D]` per token.
    """
    eps = _check_norm(x, weight, eps)
    for name, modulation in (("scale", scale), ("shift", shift)):
        checks.beside(name, modulation, x)
        checks.broadcasts(name, modulation, x.shape)
    checks.one_of("norm", norm, ("rms", "layer"))
    return adaln_op(x, scale, None, shift, None, weight, eps, norm == "layer")


def normalize(x: Tensor, weight: Tensor | None, eps: float, centered: bool = False) -> Tensor:
    """In fp32, not yet rounded."""
    if weight is not None:
        checks.broadcasts("weight", weight, x.shape[-1:])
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


def _like_wanted(grad: Tensor, wanted: int, *parameters: Any) -> list[Tensor]:
    return [
        like_first(each) if wanted >> bit & 1 else grad.new_empty(0) for bit, each in enumerate(parameters)
    ]


def _like_norm(grad: Tensor, *others: Any) -> tuple[Tensor, ...]:
    _, _, weight, bias, _, _, wanted = others
    return (like_first(grad), *_like_wanted(grad, wanted, weight, bias))


def _like_adaln(grad: Tensor, *others: Any) -> tuple[Tensor, ...]:
    _, _, _, gate, *parameters, _, _, wanted = others
    grad_update = grad.new_empty(0 if gate is None else grad.shape)
    return (grad_update, like_first(grad), *_like_wanted(grad, wanted, gate, *parameters))


def _like_gated_add(grad: Tensor, *others: Any) -> tuple[Tensor, ...]:
    _, gate, gate_table, wanted = others
    return (like_first(grad), *_like_wanted(grad, wanted, gate, gate_table))


@backward_op(_like_norm)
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


@backward_op(_like_adaln)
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


@backward_op(_like_gated_add)
def gated_add_backward(
    grad: Tensor, update: Tensor | None, gate: Tensor, gate_table: Tensor, wanted: int
) -> tuple[Tensor, ...]:
    """Of the update, the gate and its table. The residual's is `grad`."""
    wide = grad.float()
    terms = [(each, lambda: _times(wide, update)) for each in (gate, gate_table)]
    return ((wide * _plus(gate, gate_table)).to(grad.dtype), *_sums(grad, wanted, terms))


def _wanted(*parameters: Tensor | None) -> int:
    return sum([1 << bit for bit, each in enumerate(parameters) if each is not None and each.requires_grad])


def _serves_runs(parameter: Tensor, x: Tensor) -> bool:
    """Whether the rows of x that share a row of the parameter are neighbours."""
    own_sizes = (1,) * (x.dim() - parameter.dim()) + parameter.shape[:-1]
    varies = [bool(own != 1) for own, full in zip(own_sizes, x.shape) if full != 1]
    return varies == sorted(varies, reverse=True)


def _supports_backward(x: Tensor, *, alike: tuple[Any, ...] = (), beside: tuple[Any, ...] = ()) -> bool:
    """Of the parameters, those that are `alike` must have x's dtype."""
    dtype, width = x.dtype, x.shape[-1:]
    for each in alike:
        if each is not None and each.dtype != dtype:
            return False
    for each in (*alike, *beside):
        if each is not None and (
            each.shape[-1:] != width or (each.requires_grad and not _serves_runs(each, x))
        ):
            return False
    return limits.has_whole_vectors(x) and width[0] * dtype.itemsize <= limits.MAX_BACKWARD_ROW_BYTES


def norm_gradient(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centered: bool
) -> Backward | None:
    if not _supports_backward(x, beside=(weight, bias)):
        return None
    return Backward(norm_backward, (None, x, weight, bias), (eps, centered, _wanted(weight, bias)))


def _rmsnorm_gradient(out: Tensor, x: Tensor, weight: Tensor | None, eps: float, *_: bool) -> Backward | None:
    return norm_gradient(x, weight, None, eps, centered=False)


def _layernorm_gradient(
    out: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Backward | None:
    return norm_gradient(x, weight, bias, eps, centered=True)


def _add_rmsnorm_gradient(
    outputs: tuple[Tensor, Tensor], x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, *_: bool
) -> Backward | None:
    """Keeps the inputs, not their sum: callers may go on adding to that in place."""
    if residual.shape != x.shape or not _supports_backward(x, beside=(weight,)):
        return None
    return Backward(_add_rmsnorm_backward, (x, residual, weight, None), (eps, False, _wanted(weight)))


def _add_rmsnorm_backward(
    grad: Tensor, grad_sum: Tensor, x: Tensor, residual: Tensor, *others: Any
) -> tuple[Tensor, ...]:
    grad_sum, grad_weight, _ = norm_backward(grad, grad_sum, x + residual, *others)
    return grad_sum, grad_sum, grad_weight


def _adaln_gradient(out: Tensor, x: Tensor, *others: Any) -> Backward | None:
    return _modulation_gradient(_adaln_backward, x, None, None, None, *others)


def _adaln_backward(grad: Tensor, *saved: Any) -> tuple[Tensor, ...]:
    _, grad_x, _, _, *of_parameters = _add_adaln_backward(grad, None, *saved)
    return (grad_x, *of_parameters)


def _add_adaln_gradient(
    outputs: tuple[Tensor, Tensor], x: Tensor, residual: Tensor, *others: Any
) -> Backward | None:
    is_whole = residual.shape == x.shape
    return _modulation_gradient(_add_adaln_backward, outputs[1], x, *others) if is_whole else None


def _modulation_gradient(
    function: Callable[..., Any], x: Tensor, update: Tensor | None, *others: Any
) -> Backward | None:
    *parameters, eps, centered = others
    gate, gate_table, scale, scale_table, shift, shift_table, weight = parameters
    if not _supports_backward(
        x, alike=(gate, gate_table, scale, scale_table), beside=(shift, shift_table, weight)
    ):
        return None
    if gate is not None and _wanted(weight):  # a thread has registers for three sums
        return None
    summed_shift = None if _is_per_row(shift, x) else shift
    wanted = _wanted(gate, gate_table, scale, scale_table, summed_shift, shift_table, weight)
    return Backward(function, (x, update if wanted & 0b11 else None, *parameters), (eps, centered, wanted))


def _is_per_row(parameter: Tensor, x: Tensor) -> bool:
    return bool(parameter.numel() == x.numel())


def _add_adaln_backward(grad: Tensor, grad_sum: Tensor | None, *saved: Any) -> tuple[Tensor, ...]:
    x, _, gate, _, _, _, shift = saved[:7]
    grad_update, grad_x, *middle, grad_shift, grad_shift_table, grad_weight = adaln_backward(
        grad, grad_sum, *saved
    )
    if _is_per_row(shift, x):
        grad_shift = grad.reshape(shift.shape)
    return (
        grad_x if gate is None else grad_update,
        grad_x,
        *middle,
        grad_shift,
        grad_shift_table,
        grad_weight,
    )


def _gated_add_gradient(
    out: Tensor, x: Tensor, residual: Tensor, gate: Tensor, gate_table: Tensor
) -> Backward | None:
    if residual.shape != x.shape or not _supports_backward(x, alike=(gate, gate_table)):
        return None
    wanted = _wanted(gate, gate_table)
    return Backward(_gated_add_backward, (x if wanted else None, gate, gate_table), (wanted,))


def _gated_add_backward(grad: Tensor, *saved: Any) -> tuple[Tensor, ...]:
    grad_update, *of_parameters = gated_add_backward(grad, *saved)
    return (grad_update, grad, *of_parameters)


def _sum(x: Tensor, residual: Tensor, gate: Tensor | None = None, gate_table: Tensor | None = None) -> Tensor:
    checks.same_dtype("residual", residual, x)
    checks.require((gate is None) == (gate_table is None), "gate_table", "come with gate")
    _check_rows(x, residual=residual, gate=gate)
    return gate_and_add(x, gate, gate_table, residual).to(x.dtype)


def _check_rows(x: Tensor, **operands: Tensor | None) -> None:
    for name, operand in operands.items():
        if operand is not None:
            checks.broadcasts(name, operand, x.shape[-1:] if name.endswith("table") else x.shape)


@op(gradient=_gated_add_gradient)
def gated_add(x: Tensor, residual: Tensor, gate: Tensor, gate_table: Tensor) -> Tensor:
    checks.same_dtype("gate", gate, x)
    checks.same_dtype("gate_table", gate_table, x)
    return _sum(x, residual, gate, gate_table)


@op(gradient=_rmsnorm_gradient)
def rmsnorm_op(x: Tensor, weight: Tensor | None, eps: float, rounds_first: bool = False) -> Tensor:
    """With `rounds_first`, also before the weight."""
    if rounds_first:
        return _times(normalize(x, None, eps).to(x.dtype).float(), weight).to(x.dtype)
    return normalize(x, weight, eps).to(x.dtype)


@op(like_first_two, gradient=_add_rmsnorm_gradient)
def add_rmsnorm_op(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, rounds_first: bool = False
) -> tuple[Tensor, Tensor]:
    total = _sum(x, residual)
    return rmsnorm_op.reference(total, weight, eps, rounds_first), total


@op(gradient=_layernorm_gradient)
def layernorm_op(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return _plus(normalize(x, weight, eps, centered=True), bias).to(x.dtype)


@op(gradient=_adaln_gradient)
def adaln_op(
    x: Tensor,
    scale: Tensor,
    scale_table: Tensor | None,
    shift: Tensor,
    shift_table: Tensor | None,
    weight: Tensor | None,
    eps: float,
    centered: bool,
) -> Tensor:
    checks.require((scale_table is None) == (shift_table is None), "shift_table", "come with scale_table")
    _check_rows(x, scale=scale, scale_table=scale_table, shift=shift, shift_table=shift_table)
    values = normalize(x, weight, eps, centered)
    return (values * (1 + _plus(scale, scale_table)) + _plus(shift, shift_table)).to(x.dtype)


@op(like_first_two, gradient=_add_adaln_gradient)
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
    checks.require(scale_table is not None, "scale_table", "be given")
    total = _sum(x, residual, gate, gate_table)
    return adaln_op.reference(total, scale, scale_table, shift, shift_table, weight, eps, centered), total
