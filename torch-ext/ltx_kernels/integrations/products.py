"""Linear layers, with what surrounds them, in one launch where they are plain and that is faster.

With `fp8`, a product that can run in FP8 does. An x that comes quantised has been found fit already.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..ops.unchecked import linear, linear_kv, linear_qkv
from ..reference.linear import NO_ACTIVATION
from . import fp8 as narrow
from .choice import allows_fp8, takes_fp8, takes_our_product
from .fp8 import Quantized
from .plain import are_alike, linear_parameters, needs_gradients


def quantized_for(x: Tensor | Quantized, fp8: bool, *layers: Any) -> Tensor | Quantized:
    return Quantized.of(x) if fp8 and isinstance(x, Tensor) and takes_fp8(x, *layers) else x


def project(layer: Any, x: Tensor | Quantized, fp8: bool) -> Tensor:
    x = quantized_for(x, fp8, layer)
    if isinstance(x, Quantized):
        return narrow.project(layer, x, NO_ACTIVATION)
    if takes_our_product(x, layer):
        return linear(x, *linear_parameters(layer), NO_ACTIVATION, None, None, None, 0)
    return layer(x)


def call_or_quantize(layer: Any, x: Tensor | Quantized, fp8: bool) -> Tensor:
    """As `project`, where 16-bit products are PyTorch's."""
    x = quantized_for(x, fp8, layer)
    return narrow.project(layer, x, NO_ACTIVATION) if isinstance(x, Quantized) else layer(x)


def project_qkv(q: Any, k: Any, v: Any, x: Tensor | Quantized, fp8: bool) -> tuple[Tensor, Tensor, Tensor]:
    x = quantized_for(x, fp8, q, k, v)
    if isinstance(x, Quantized):
        return narrow.project_qkv(q, k, v, x)
    if takes_our_product(x, q, k, v):
        return linear_qkv(x, *linear_parameters(q), *linear_parameters(k), *linear_parameters(v), 0)
    return q(x), k(x), v(x)


def project_kv(k: Any, v: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    if takes_our_product(x, k, v):
        return linear_kv(x, *linear_parameters(k), *linear_parameters(v), 0)
    return k(x), v(x)


def project_onto(
    residual: Tensor,
    layer: Any,
    x: Tensor | Quantized,
    fp8: bool,
    gate: Tensor | None = None,
    table: Tensor | None = None,
) -> Tensor | None:
    """`residual + (gate + table) * layer(x)`, or None if the caller has to do it in steps."""
    if not (isinstance(x, Quantized) or takes_our_product(x, layer)):
        return None
    weight, bias = linear_parameters(layer)
    if (
        not are_alike(residual, weight, gate, table)
        or residual.shape != (*x.shape[:-1], weight.shape[0])
        or needs_gradients(residual, gate, table)
    ):
        return None
    if isinstance(x, Quantized) or (fp8 and allows_fp8(x, layer)):
        return narrow.project(layer, Quantized.of(x), NO_ACTIVATION, gate, table, residual)
    return linear(x, weight, bias, NO_ACTIVATION, gate, table, residual, 0)
