"""The probes of FP8, beside PyTorch's own, and of INT8, beside the 16 bits that it has to beat."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..dispatch.paths import HOPPER
from ..ops import fp8
from ..ops.activations import NO_ACTIVATION
from ..ops.attention import attention
from ..ops.quantized import FP8, INT8
from . import stock
from .stock import EPS
from .trial import Probe


def _restored(rows: tuple[Tensor, ...]) -> Tensor:
    return rows[0].float() * rows[1][..., None]


def _norm_linear(x: Tensor, norm: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    rest = (NO_ACTIVATION, *(None,) * 5, x.dtype == torch.float16)
    return INT8.linear(*INT8.rmsnorm(x, norm, EPS)[:2], weight, None, bias, *rest)


_FP8: dict[str, Any] = {"path": "fp8", "dtypes": (torch.bfloat16,), "only_on": HOPPER}

PROBES = (
    Probe(
        name="RMSNorm to e4m3",
        inputs=lambda new: (new(4096, 4096), new(4096)),
        ours=lambda x, weight: FP8.rmsnorm(x, weight, EPS),
        stock=lambda x, weight: stock.quantize(stock.rmsnorm(x, weight)),
        judged=_restored,
        **_FP8,
    ),
    Probe(
        name="attention to e4m3",
        inputs=lambda new: new(3, 2, 2688, 32, 64).unbind(),
        ours=lambda q, k, v: fp8.attention_fp8(q, k, v, None, q.shape[-1] ** -0.5, False),
        stock=stock.attention_fp8,
        judged=_restored,
        **_FP8,
    ),
    Probe(
        name="GEMM",
        inputs=lambda new: (
            *stock.quantize(new(5376, 2048)),
            *stock.quantize(new.weight(8192, 2048)),
            new(8192),
        ),
        ours=lambda *operands: FP8.linear(*operands, 0, *(None,) * 5, False),
        stock=stock.linear_fp8,
        **_FP8,
    ),
    Probe(
        "int8",
        "RMSNorm and GEMM",
        lambda new: (new(5376, 4096), new(4096), new.weight(4096, 4096), new(4096)),
        _norm_linear,
        lambda x, norm, *layer: functional.linear(stock.rmsnorm(x, norm), *layer),
        tolerance=0.02,
    ),
    Probe(
        "int8",
        "attention, 8,192 tokens",
        lambda new: new(3, 1, 8192, 8, 128).unbind(),
        lambda q, k, v: attention(q, k, v, int8=True),
        stock.attention,
        tolerance=0.05,
    ),
)
