"""Linear layers, with what surrounds them, in one launch where they are plain and that is faster."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..ops.unchecked import linear, linear_qkv
from ..reference.linear import NO_ACTIVATION
from .choice import takes_our_product
from .plain import are_alike, needs_gradients


def project(layer: Any, x: Tensor) -> Tensor:
    if takes_our_product(x, layer):
        return linear(x, layer.weight, layer.bias, NO_ACTIVATION, None, None, None, 0)
    return layer(x)


def project_qkv(q: Any, k: Any, v: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if takes_our_product(x, q, k, v):
        return linear_qkv(x, q.weight, q.bias, k.weight, k.bias, v.weight, v.bias, 0)
    return q(x), k(x), v(x)


def project_onto(
    residual: Tensor, layer: Any, x: Tensor, gate: Tensor | None = None, table: Tensor | None = None
) -> Tensor | None:
    """`residual + (gate + table) * layer(x)`, or None if the caller has to do it in steps."""
    if (
        takes_our_product(x, layer)
        and are_alike(x, residual, gate, table)
        and residual.shape == (*x.shape[:-1], layer.weight.shape[0])
        and not needs_gradients(residual, gate, table)
    ):
        return linear(x, layer.weight, layer.bias, NO_ACTIVATION, gate, table, residual, 0)
    return None
