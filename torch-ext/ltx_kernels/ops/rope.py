"""Rotary embeddings of `[B, S, H, D]` tensors. Tables may have any supported dtype."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..dispatch import limits
from . import checks
from .norms import norm_backward, norm_gradient, normalize
from .registration import Backward, backward_op, inference_op, like_first_two, op


def _check_heads(x: Tensor) -> None:
    checks.floating("x", x)
    if x.dim() != 4 or x.shape[-1] % 2:
        raise ValueError(f"x must be [B, S, H, D] with an even D, got shape {tuple(x.shape)}")


def _three_sizes(name: str, values: Sequence[int]) -> list[int]:
    is_triple = isinstance(values, (tuple, list)) and len(values) == 3
    if not is_triple or not all(checks.is_integer(value) and 0 <= value < 2**63 for value in values):
        raise ValueError(f"{name} must be three integers, from 0 to 2^63, got {values!r}")
    return [checks.integer(value) for value in values]


def rope(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """Turns element i with element i + D/2, or adjacent pairs if `interleaved`.

    cos and sin are 4-D, end in D and broadcast to x.
    """
    _check_heads(x)
    for name, table in (("cos", cos), ("sin", sin)):
        checks.beside(name, table, x)
        if table.dim() != 4 or table.shape[-1] != x.shape[-1]:
            raise ValueError(f"{name} must be 4-D and end in {x.shape[-1]}, got shape {tuple(table.shape)}")
        checks.broadcasts(name, table, x.shape)
    return rope_op(x, cos, sin, checks.flag("interleaved", interleaved))


def rope_3d(
    x: Tensor, grid: Sequence[int], *, axis_dims: Sequence[int] | None = None, theta: float = 10000.0
) -> Tensor:
    """Rotary embedding over the row-major `grid` (t, h, w), with no tables.

    `axis_dims` are three even widths that sum to D; by default h and w get `2 * (D // 6)` and t the
    rest. Adjacent pair i of an axis of width d turns by `position * theta ** (-2 * i / d)`.
    """
    _check_heads(x)
    frames, height, width = _three_sizes("grid", grid)
    if frames * height * width != x.shape[1]:
        raise ValueError(f"grid {tuple(grid)} does not match the {x.shape[1]} tokens of x")
    size = x.shape[-1]
    spatial = 2 * (size // 6)
    dims = (
        [size - 2 * spatial, spatial, spatial] if axis_dims is None else _three_sizes("axis_dims", axis_dims)
    )
    if sum(dims) != size or any(dim % 2 for dim in dims):
        raise ValueError(f"axis_dims must be even and sum to {size}, got {tuple(dims)}")
    theta = checks.number("theta", theta)
    if not theta > 0:
        raise ValueError(f"theta must be positive, got {theta}")
    return rope_3d_op(x, height, width, dims, theta)


@backward_op()
def rope_backward(grad: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """The transpose: each element takes its partner's sine, so the tables need not repeat their values."""
    if interleaved and cos.shape[-1] != grad.shape[-1]:
        cos, sin = cos.repeat_interleave(2, dim=-1), sin.repeat_interleave(2, dim=-1)
    wide = grad.float()
    pairs, axis = ((-1, 2), -1) if interleaved else ((2, -1), -2)
    first, second = (wide * sin).unflatten(-1, pairs).unbind(axis)
    return (wide * cos + torch.stack([second, -first], dim=axis).flatten(-2)).to(grad.dtype)


@backward_op(like_first_two)
def rope_qk_backward(
    grad_q: Tensor, grad_k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
) -> tuple[Tensor, Tensor]:
    return rope_backward.reference(grad_q, cos, sin, interleaved), rope_backward.reference(
        grad_k, cos, sin, interleaved
    )


def _supports_backward(heads: tuple[Tensor, ...], cos: Tensor, sin: Tensor, interleaved: bool) -> bool:
    size = heads[0].shape[-1]
    return (
        all(limits.has_whole_vectors(each, 1 if interleaved else 2) for each in heads)
        and sum(each.numel() for each in heads) <= limits.MAX_BACKWARD_ELEMENTS
        and not (cos.requires_grad or sin.requires_grad)
        and cos.dtype == sin.dtype
        and (cos.dtype == heads[0].dtype or cos.element_size() == 4)
        and cos.shape[-1:] == sin.shape[-1:]
        and (cos.shape[-1:] == (size,) or (interleaved and cos.shape[-1:] == (size // 2,)))
    )


def _rope_gradient(out: Tensor, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Backward | None:
    """The map is linear, so x is not kept."""
    is_supported = _supports_backward((x,), cos, sin, interleaved)
    return Backward(rope_backward, (cos, sin), (interleaved,)) if is_supported else None


def _rope_qk_gradient(outputs: tuple[Tensor, Tensor], q: Tensor, k: Tensor, *others: Any) -> Backward | None:
    cos, sin, interleaved = others[:3]
    is_supported = _supports_backward((q, k), cos, sin, interleaved)
    return Backward(rope_qk_backward, (cos, sin), (interleaved,)) if is_supported else None


def _norm_rope_qk_gradient(
    outputs: tuple[Tensor, Tensor], q: Tensor, k: Tensor, *others: Any
) -> Backward | None:
    q_weight, k_weight, cos, sin, eps, interleaved = others
    q_norm, k_norm = (
        norm_gradient(q, q_weight, None, eps, False),
        norm_gradient(k, k_weight, None, eps, False),
    )
    if q_norm is None or k_norm is None or not _supports_backward((q, k), cos, sin, interleaved):
        return None
    constants = interleaved, q_norm.constants, k_norm.constants
    return Backward(_norm_rope_qk_backward, (q, k, q_weight, k_weight, cos, sin), constants)


def _norm_rope_qk_backward(grad_q: Tensor, grad_k: Tensor, *saved: Any) -> tuple[Tensor, ...]:
    q, k, q_weight, k_weight, cos, sin, interleaved, of_q, of_k = saved
    grad_q, grad_k = rope_qk_backward(grad_q, grad_k, cos, sin, interleaved)
    grad_q, grad_q_weight, _ = norm_backward(grad_q, None, q, q_weight, None, *of_q)
    grad_k, grad_k_weight, _ = norm_backward(grad_k, None, k, k_weight, None, *of_k)
    return grad_q, grad_k, grad_q_weight, grad_k_weight


def _rotate(
    values: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, products: torch.dtype = torch.float32
) -> Tensor:
    """Interleaved tables may end in D/2: one value a pair."""
    half = values.shape[-1] // 2
    checks.require(values.dim() == 4 and values.shape[3] % 2 == 0, "x", "be [B, S, H, D] with an even D")
    for name, table in (("cos", cos), ("sin", sin)):
        checks.broadcasts(
            name, table, (*values.shape[:3], half if interleaved and cos.shape[-1] == half else 2 * half)
        )
    if not interleaved:
        partners = torch.cat([-values[..., half:], values[..., :half]], dim=-1)
    else:
        partners = torch.stack([-values[..., 1::2], values[..., ::2]], dim=-1).flatten(-2)
        if cos.shape[-1] == half:
            cos, sin = cos.repeat_interleave(2, dim=-1), sin.repeat_interleave(2, dim=-1)
    return (values * cos.float()).to(products) + (partners * sin.float()).to(products)


@op(gradient=_rope_gradient)
def rope_op(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    return _rotate(x.float(), cos, sin, interleaved).to(x.dtype)


@op(like_first_two, gradient=_rope_qk_gradient)
def rope_qk(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, rounds_first: bool = False
) -> tuple[Tensor, Tensor]:
    """With `rounds_first`, also each product before their sum."""
    checks.same_dtype("k", k, q)
    checks.require(not (interleaved and rounds_first), "rounds_first", "not be for interleaved pairs")
    products = q.dtype if rounds_first else torch.float32
    query, key = [_rotate(each.float(), cos, sin, interleaved, products).to(q.dtype) for each in (q, k)]
    return query, key


@op(like_first_two, gradient=_norm_rope_qk_gradient)
def norm_rope_qk(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float,
    interleaved: bool,
) -> tuple[Tensor, Tensor]:
    checks.same_dtype("k", k, q)
    return (
        _rotate(normalize(q, q_weight, eps), cos, sin, interleaved).to(q.dtype),
        _rotate(normalize(k, k_weight, eps), cos, sin, interleaved).to(k.dtype),
    )


def supports_wide_norm(dtype: torch.dtype, width: int, head_dim: int, cos: Tensor, sin: Tensor) -> bool:
    return (
        dtype in (torch.float16, torch.bfloat16)
        and head_dim % limits.VECTOR_BYTES == 0
        and width <= limits.MAX_WIDE_ROPE_WIDTH
        and cos.dtype == sin.dtype
        and cos.dtype in (dtype, torch.float32)
        and 2 * cos.shape[-1] == head_dim
    )


def _like_queries_and_keys(q: Tensor, k: Tensor | None, *_: object) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(0 if k is None else k.shape)


@inference_op(_like_queries_and_keys)
def wide_norm_rope(
    q: Tensor,
    k: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float,
    interleaved: bool,
) -> tuple[Tensor, Tensor]:
    """As `norm_rope_qk` with norms that span the heads. The tables hold one value a pair."""
    is_supported = q.dim() == 4 and supports_wide_norm(q.dtype, q.shape[2] * q.shape[3], q.shape[3], cos, sin)
    checks.require(is_supported, "q", "be 16-bit heads that the kernel and the tables fit")
    checks.require(k is None or k.shape == q.shape, "k", "have the shape of q")
    if not interleaved:
        cos, sin = cos.tile(2), sin.tile(2)

    def rotated(x: Tensor, weight: Tensor | None) -> Tensor:
        for name, each in (("k", x), ("weight", q if weight is None else weight)):
            checks.same_dtype(name, each, q)
        return _rotate(normalize(x.flatten(2), weight, eps).reshape(x.shape), cos, sin, interleaved).to(
            x.dtype
        )

    return rotated(q, q_weight), q.new_empty(0) if k is None else rotated(k, k_weight)


@op()
def rope_3d_op(x: Tensor, height: int, width: int, axis_dims: Sequence[int], theta: float) -> Tensor:
    if x.numel() == 0:
        return x.clone()
    token = torch.arange(x.shape[1], device=x.device)
    positions = (token // (height * width), token // width % height, token % width)
    parts = []
    for position, dims in zip(positions, axis_dims):
        exponents = torch.arange(0, dims, 2, device=x.device, dtype=torch.float32) / dims
        parts.append(position[:, None] * theta**-exponents)
    angles = torch.cat(parts, dim=-1)[None, :, None]
    return rope_op.reference(x, angles.cos(), angles.sin(), interleaved=True)
