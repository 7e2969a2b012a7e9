"""The norm of Gemma, Gemma 2 and Gemma 3, as in transformers."""

from __future__ import annotations

import torch
from torch import Tensor

from ..ops.unchecked import adaln
from .family import Family
from .forwards import Patch
from .plain import are_beside


class RMSNorm(Patch):
    """It scales by `1 + weight`, a sum that must not be rounded: to the kernel, that is a modulation."""

    summary = "norm and 1 + weight in one kernel"
    signatures = ("x",)
    reads = "weight"

    def __call__(self, x: Tensor) -> Tensor:
        weight = self.module.weight
        if not are_beside(x, weight) or weight.shape != x.shape[-1:]:
            return self.stock(x)
        return adaln(x, weight, None, torch.zeros_like(weight), None, None, self.module.eps, False)


FAMILY = Family(
    own={
        f"transformers.models.{name.lower()}.modeling_{name.lower()}.{name}RMSNorm": RMSNorm
        for name in ("Gemma", "Gemma2", "Gemma3")
    },
    borrowed={},
)
