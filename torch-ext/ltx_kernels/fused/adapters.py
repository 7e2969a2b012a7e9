"""The adapters of the layers of one input, as the two matrices that a GEMM takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops import weights
from ..patching.linears import Adapter, Linear

NO_EPILOGUE = (None, None, None)  # no gate, gate table or residual
NO_LORA = (None, None)


def packing_of(layers: Sequence[Linear]) -> tuple[Any, ...]:
    """`pack_lora`'s first five arguments."""
    adapters: list[Adapter] = []
    counts = []
    for layer in layers:
        adapters += layer.adapters or ()
        counts.append(len(layer.adapters or ()))
    downs, ups, scales, _ = zip(*adapters)
    if Tensor not in map(type, scales):
        return downs, ups, scales, (), counts
    device_scales = [torch.as_tensor(each, dtype=torch.float32, device=ups[0].device) for each in scales]
    return downs, ups, [1.0] * len(scales), device_scales, counts


def packed(layers: Sequence[Any], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The down- and up-projections of all the layers' adapters: see `pack_lora`."""
    return weights.pack_lora(*packing_of(layers), [each.weight.shape[0] for each in layers], dtype)
