"""Activations in FP8, and the linear layers that take them. The caller has asked `takes_fp8`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..ops.fp8 import attention_fp8, linear_fp8, linear_glu_fp8, linear_qkv_fp8, linear_to_fp8
from .fp8_lookahead import fp8_weight


@dataclass(eq=False)  # torch.compile 2.10 cannot trace the properties of a NamedTuple
class Quantized:
    """Stands for a 16-bit tensor on its way into a product. Without scales, the product quantises it."""

    dtype: torch.dtype
    values: Tensor
    scales: Tensor | None = None
    norms: Tensor | None = None

    @classmethod
    def of(cls, x: Tensor | Quantized) -> Quantized:
        return x if isinstance(x, Quantized) else cls(x.dtype, x)

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def is_float16(self) -> bool:
        return self.dtype == torch.float16


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, causal: bool
) -> Quantized:
    """From `[B, S, H, D]` tensors, to the heads side by side."""
    return Quantized(query.dtype, *attention_fp8(query, key, value, mask, scale, causal))


def _operands(*layers: Any) -> list[Tensor | None]:
    return [each for layer in layers for each in (*fp8_weight(layer)[:2], layer.bias)]


def project(
    layer: Any,
    x: Quantized,
    activation: int,
    gate: Tensor | None = None,
    table: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    return linear_fp8(x.values, x.scales, *_operands(layer), activation, gate, table, residual, x.is_float16)


def project_qkv(q: Any, k: Any, v: Any, x: Quantized) -> tuple[Tensor, Tensor, Tensor]:
    return linear_qkv_fp8(x.values, x.scales, *_operands(q, k, v), x.is_float16)


def project_glu(gate: Any, up: Any, x: Quantized, activation: int) -> Tensor:
    return linear_glu_fp8(x.values, x.scales, *_operands(gate, up), activation, x.is_float16)


def project_to_fp8(layer: Any, x: Quantized, activation: int) -> Quantized:
    rows = (x.values, x.scales, x.norms)
    return Quantized(x.dtype, *linear_to_fp8(*rows, *fp8_weight(layer), layer.bias, activation, x.is_float16))
