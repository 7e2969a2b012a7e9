"""An activation in 8 bits, on its way into a GEMM."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ..patching.pending import Activation, Pending, value


@dataclass(eq=False)
class Quantized:
    """The values' dtype is the format. Without scales it is still 16 bits, and the GEMM quantises."""

    dtype: torch.dtype  # of the tensor that it stands for
    values: Tensor
    scales: Tensor | None = None
    norms: Tensor | None = None


class Quantizable(Pending):
    """What a kernel can write in 8 bits itself."""

    def quantized(self) -> Quantized | None:
        raise NotImplementedError


def quantized(x: Activation) -> Quantized:
    fused = x.quantized() if isinstance(x, Quantizable) else None
    if fused is not None:
        return fused
    values = value(x)
    return Quantized(values.dtype, values)
