"""Our ops keep their input's dtype. These wrappers promote as the stock modules' arithmetic does."""

from __future__ import annotations

import torch
from torch import Tensor

from ..ops.unchecked import rmsnorm


def promote(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    if first.dtype == second.dtype:
        return first, second
    dtype = torch.promote_types(first.dtype, second.dtype)
    return first.to(dtype), second.to(dtype)


def promoted_rmsnorm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """transformers' RMSNorm, whose result is widened by a wider weight."""
    if weight.dtype == x.dtype or x.dtype == torch.float32:
        return rmsnorm(x, weight, eps)
    return weight * rmsnorm(x, None, eps)
