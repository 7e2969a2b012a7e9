"""An activation in 8 bits, on its way into a GEMM."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ..ops.quantized import Format
from ..patching.pending import Activation, Pending, value


@dataclass(eq=False)
class Quantized:
    """Without scales the values still have 16 bits, and the GEMM quantises."""

    format: Format
    dtype: torch.dtype  # of the tensor that it stands for
    values: Tensor
    scales: Tensor | None = None
    norms: Tensor | None = None


class Quantizable(Pending):
    """What a kernel may be able to write in 8 bits itself."""

    def quantized(self, format: Format) -> Quantized | None:
        raise NotImplementedError


def quantized(format: Format, x: Activation, before_gemm: bool) -> Quantized:
    """With `before_gemm`, x's 16 bits can be freed before the GEMM allocates its output."""
    fused = x.quantized(format) if isinstance(x, Quantizable) else None
    if fused is not None:
        return fused
    values = value(x)
    return Quantized(format, values.dtype, *(format.quantize(values) if before_gemm else [values]))
