"""Which calls of a row op the backward ops cover, and what each keeps for them.

A rule takes an op's result and its arguments, and returns None to leave the call to the reference. The
conditions are the CUDA kernels', on every device. Strides do not count: the bindings copy what they must.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from . import backward
from .registration import Backward

VECTOR_BYTES = 16
MAX_ROW_BYTES = 16384  # of a norm, whose row stays in registers
MAX_ELEMENTS = 2**32


def _has_vectors(x: Tensor, parts: int = 1) -> bool:
    """Whether each of a row's equal `parts` is whole vectors."""
    is_countable = x.dim() > 0 and 0 < x.numel() <= MAX_ELEMENTS
    return is_countable and x.shape[-1] * x.element_size() % (parts * VECTOR_BYTES) == 0


def _is_wanted(parameter: Tensor | None) -> bool:
    return parameter is not None and parameter.requires_grad


def _wanted(*parameters: Tensor | None) -> int:
    return sum(_is_wanted(each) << bit for bit, each in enumerate(parameters))


def _serves_runs(parameter: Tensor, x: Tensor) -> bool:
    """Whether the rows of x that share a row of the parameter are neighbours."""
    own_sizes = (1,) * (x.dim() - parameter.dim()) + parameter.shape[:-1]
    varies = [bool(own != 1) for own, full in zip(own_sizes, x.shape) if full != 1]
    return varies == sorted(varies, reverse=True)


def _fits_norm(x: Tensor, *, alike: tuple[Any, ...] = (), beside: tuple[Any, ...] = ()) -> bool:
    """Of the parameters, those that are `alike` must have x's dtype."""
    return (
        _has_vectors(x)
        and x.shape[-1] * x.element_size() <= MAX_ROW_BYTES
        and all(each is None or each.dtype == x.dtype for each in alike)
        and all(
            each.shape[-1:] == x.shape[-1:] and (not each.requires_grad or _serves_runs(each, x))
            for each in (*alike, *beside)
            if each is not None
        )
    )


def _fits_rope(heads: tuple[Tensor, ...], cos: Tensor, sin: Tensor, interleaved: bool) -> bool:
    size = heads[0].shape[-1]
    return (
        all(_has_vectors(each, 1 if interleaved else 2) for each in heads)
        and sum(each.numel() for each in heads) <= MAX_ELEMENTS
        and not (cos.requires_grad or sin.requires_grad)
        and cos.dtype == sin.dtype
        and (cos.dtype == heads[0].dtype or cos.element_size() == 4)
        and cos.shape[-1:] == sin.shape[-1:]
        and (cos.shape[-1:] == (size,) or (interleaved and cos.shape[-1:] == (size // 2,)))
    )


def rmsnorm(out: Tensor, x: Tensor, weight: Tensor | None, eps: float) -> Backward | None:
    return _norm(x, weight, None, eps, centered=False)


def layernorm(
    out: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Backward | None:
    return _norm(x, weight, bias, eps, centered=True)


def _norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centered: bool
) -> Backward | None:
    if not _fits_norm(x, beside=(weight, bias)):
        return None
    return Backward(backward.norm, (None, x, weight, bias, eps, centered, _wanted(weight, bias)))


def add_rmsnorm(
    outputs: tuple[Tensor, Tensor], x: Tensor, residual: Tensor, weight: Tensor | None, eps: float
) -> Backward | None:
    """Keeps the inputs, not their sum: callers may go on adding to that in place."""
    if residual.shape != x.shape or not _fits_norm(x, beside=(weight,)):
        return None
    return Backward(_add_rmsnorm_backward, (x, residual, weight, None, eps, False, _wanted(weight)))


def _add_rmsnorm_backward(
    grad: Tensor, grad_sum: Tensor, x: Tensor, residual: Tensor, *others: Any
) -> tuple[Tensor, ...]:
    grad_sum, grad_weight, _ = backward.norm(grad, grad_sum, x + residual, *others)
    return grad_sum, grad_sum, grad_weight


def adaln(out: Tensor, x: Tensor, *others: Any) -> Backward | None:
    saved = _saved_for_modulation(x, None, None, None, *others)
    return None if saved is None else Backward(_adaln_backward, saved)


def _adaln_backward(grad: Tensor, *saved: Any) -> tuple[Tensor, ...]:
    _, grad_x, _, _, *of_parameters = _add_adaln_backward(grad, None, *saved)
    return (grad_x, *of_parameters)


def add_adaln(outputs: tuple[Tensor, Tensor], x: Tensor, residual: Tensor, *others: Any) -> Backward | None:
    saved = _saved_for_modulation(outputs[1], x, *others) if residual.shape == x.shape else None
    return None if saved is None else Backward(_add_adaln_backward, saved)


def _saved_for_modulation(x: Tensor, update: Tensor | None, *others: Any) -> tuple[object, ...] | None:
    *parameters, eps, centered = others
    gate, gate_table, scale, scale_table, shift, shift_table, weight = parameters
    if not _fits_norm(x, alike=(gate, gate_table, scale, scale_table), beside=(shift, shift_table, weight)):
        return None
    if gate is not None and _is_wanted(weight):  # a thread has registers for three sums
        return None
    summed_shift = None if _is_per_row(shift, x) else shift
    wanted = _wanted(gate, gate_table, scale, scale_table, summed_shift, shift_table, weight)
    return (x, update if _wanted(gate, gate_table) else None, *parameters, eps, centered, wanted)


def _is_per_row(parameter: Tensor, x: Tensor) -> bool:
    return bool(parameter.numel() == x.numel())


def _add_adaln_backward(grad: Tensor, grad_sum: Tensor | None, *saved: Any) -> tuple[Tensor, ...]:
    x, _, gate, _, _, _, shift = saved[:7]
    grad_update, grad_x, *middle, grad_shift, grad_shift_table, grad_weight = backward.adaln(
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


def gated_add(out: Tensor, x: Tensor, residual: Tensor, gate: Tensor, gate_table: Tensor) -> Backward | None:
    if residual.shape != x.shape or not _fits_norm(x, alike=(gate, gate_table)):
        return None
    wanted = _wanted(gate, gate_table)
    return Backward(_gated_add_backward, (x if wanted else None, gate, gate_table, wanted))


def _gated_add_backward(grad: Tensor, *saved: Any) -> tuple[Tensor, ...]:
    grad_update, *of_parameters = backward.gated_add(grad, *saved)
    return (grad_update, grad, *of_parameters)


def gelu(out: Tensor, x: Tensor, tanh: bool) -> Backward | None:
    return Backward(backward.gelu, (x, tanh)) if _has_vectors(x) else None


def geglu(out: Tensor, x: Tensor, tanh: bool) -> Backward | None:
    return Backward(backward.geglu, (x, tanh)) if _has_vectors(x, 2) else None


def silu(out: Tensor, x: Tensor) -> Backward | None:
    return Backward(backward.silu, (x,)) if _has_vectors(x) else None


def swiglu(out: Tensor, gate: Tensor, up: Tensor) -> Backward | None:
    return Backward(backward.swiglu, (gate, up)) if _has_vectors(gate) and up.shape == gate.shape else None


def rope(out: Tensor, x: Tensor, *tables: Any) -> Backward | None:
    """The map is linear, so x is not kept."""
    return Backward(backward.rope, tables) if _fits_rope((x,), *tables) else None


def rope_qk(outputs: tuple[Tensor, Tensor], q: Tensor, k: Tensor, *tables: Any) -> Backward | None:
    return Backward(backward.rope_qk, tables) if _fits_rope((q, k), *tables) else None


def norm_rope_qk(outputs: tuple[Tensor, Tensor], q: Tensor, k: Tensor, *others: Any) -> Backward | None:
    q_weight, k_weight, cos, sin, eps, interleaved = others
    q_norm, k_norm = _norm(q, q_weight, None, eps, False), _norm(k, k_weight, None, eps, False)
    if q_norm is None or k_norm is None or not _fits_rope((q, k), cos, sin, interleaved):
        return None
    return Backward(_norm_rope_qk_backward, (cos, sin, interleaved, *q_norm.saved, *k_norm.saved))


def _norm_rope_qk_backward(
    grad_q: Tensor, grad_k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, *norms: Any
) -> tuple[Tensor, ...]:
    half = len(norms) // 2
    grad_q, grad_k = backward.rope_qk(grad_q, grad_k, cos, sin, interleaved)
    grad_q, grad_q_weight, _ = backward.norm(grad_q, *norms[:half])
    grad_k, grad_k_weight, _ = backward.norm(grad_k, *norms[half:])
    return grad_q, grad_k, grad_q_weight, grad_k_weight
