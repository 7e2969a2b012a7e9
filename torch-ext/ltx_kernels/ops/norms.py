"""Norms over the last dimension, and the residual adds and modulation around them.

Results have x's dtype. Weights, biases, scales and shifts may have any supported dtype.
"""

from __future__ import annotations

from torch import Tensor

from . import checks, unchecked


def _check_norm(x: Tensor, weight: Tensor | None, eps: float) -> float:
    checks.floating("x", x, min_dims=1)
    checks.one_row("weight", weight, x)
    return checks.epsilon(eps)


def rmsnorm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """`x / sqrt(mean(x^2) + eps) * weight`."""
    eps = _check_norm(x, weight, eps)
    return unchecked.rmsnorm(x, weight, eps)


def add_rmsnorm(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """`(rmsnorm(x + residual), x + residual)`; residual has x's shape and dtype."""
    eps = _check_norm(x, weight, eps)
    checks.twin("residual", residual, x)
    return unchecked.add_rmsnorm(x, residual, weight, eps)


def layernorm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`."""
    eps = _check_norm(x, weight, eps)
    checks.one_row("bias", bias, x)
    return unchecked.layernorm(x, weight, bias, eps)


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
    return unchecked.adaln(x, scale, None, shift, None, weight, eps, norm == "layer")
