"""The matrix product with its epilogues."""

from __future__ import annotations

from torch import Tensor

from ..reference.linear import ACTIVATIONS
from . import arch, checks, unchecked


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    gate: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`residual + gate * activation(x @ weight.T + bias)`, all of one dtype.

    `activation` is "gelu", "gelu_tanh" or "silu". `gate` and `residual` broadcast to the result: a
    gate is `[B, 1, N]` per sample and `[B, S, N]` per token.
    """
    checks.floating("x", x, min_dims=1)
    checks.same_dtype("weight", weight, x)
    if weight.dim() != 2 or weight.shape[1] != x.shape[-1]:
        raise ValueError(f"weight must have shape (N, {x.shape[-1]}), got {tuple(weight.shape)}")
    if bias is not None:
        checks.same_dtype("bias", bias, x)
        checks.has_shape("bias", bias, weight.shape[:1])
    checks.one_of("activation", activation, ACTIVATIONS)
    for name, extra in (("gate", gate), ("residual", residual)):
        if extra is not None:
            checks.same_dtype(name, extra, x)
            checks.broadcasts(name, extra, (*x.shape[:-1], weight.shape[0]))
    return unchecked.linear(x, weight, bias, ACTIVATIONS.index(activation), gate, None, residual, arch.forced)
