"""How much of a model gets what `patch` was asked for, as the model is now."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from ..dispatch.limits import MAX_QUANTIZED_WIDTH
from ..ops.attention_int8 import HEAD_DIMS
from ..ops.quantized import Format
from . import linears
from .targets import Found

HALF_DTYPES = (torch.float16, torch.bfloat16)
TOO_WIDE = "are neither float16 nor bfloat16"


class Coverage(NamedTuple):
    is_any: bool
    shortfall: str  # empty if there is none

    @classmethod
    def of(cls, obstacles: Iterable[str | None], layers: str, if_none: str = "") -> Coverage:
        """From what keeps each layer out, if anything does."""
        counts = Counter(obstacles)
        total, clear = sum(counts.values()), counts.pop(None, 0)
        reasons = (f"{count} of its {total} {layers} layers {reason}" for reason, count in counts.items())
        return cls(clear > 0, "; ".join(reasons) if total else if_none)


def _linears(patched: list[Found]) -> Iterator[nn.Module]:
    for each in patched:
        for name in each.patch.linears.split() if each.patch else ():
            with contextlib.suppress(AttributeError):  # such as the projections of a joint attention
                yield each.module.get_submodule(name)


def _linear_obstacle(layer: nn.Module, format: Format | None) -> str | None:
    try:
        found = linears.read(layer)
    except linears.Unreadable as reason:
        return str(reason)
    if format is not None and found.dtype not in HALF_DTYPES:
        return TOO_WIDE
    if format is not None and not format.supports(found.weight.shape[1]):
        return f"have a K that is no multiple of {format.width_multiple}, or above {MAX_QUANTIZED_WIDTH:,}"
    return None


def of_linears(patched: list[Found], format: Format | None = None) -> Coverage:
    """Those that can run in the format; with none, those that need not be called as they are."""
    obstacles = (_linear_obstacle(each, format) for each in _linears(patched))
    return Coverage.of(obstacles, "linear", "none of its GEMMs is ours" if format else "")


def _attention_obstacle(head_dim: int, module: Any) -> str | None:
    if head_dim not in HEAD_DIMS:
        return "have a head_dim other than 64 or 128"
    return TOO_WIDE if all(each.dtype == torch.float32 for each in module.parameters()) else None


def of_int8_attention(patched: list[Found]) -> Coverage:
    obstacles = (
        _attention_obstacle(each.patch.head_dim(each.module), each.module)
        for each in patched
        if each.patch and each.patch.head_dim
    )
    return Coverage.of(obstacles, "attention", "none of its attention is ours")
