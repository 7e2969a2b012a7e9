"""How much of a model would run in FP8, as the model is now."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from .plain import runs_stock
from .targets import Found


def _layers(patched: Iterable[Found]) -> Iterator[nn.Module]:
    for each in patched:
        for name in each.kind.fp8_layers.split() if each.kind else ():
            with contextlib.suppress(AttributeError):  # such as the projections of a joint attention
                yield each.module.get_submodule(name)


def _obstacle(layer: Any) -> str | None:
    if type(layer) is not nn.Linear or type(layer.weight) not in (torch.Tensor, nn.Parameter):
        return "have an adapter or are quantised"
    if not runs_stock(layer):
        return "have hooks, as layerwise casting and offloading add"
    if layer.weight.dtype not in (torch.float16, torch.bfloat16):
        return "are neither float16 nor bfloat16"
    return None


def fp8_shortfall(patched: Iterable[Found]) -> tuple[bool, str | None]:
    """Whether any layer runs in FP8, and why not all do."""
    obstacles = Counter(map(_obstacle, _layers(patched)))
    total, running = sum(obstacles.values()), obstacles.pop(None, 0)
    if not total:
        return False, "none of its products is ours"
    reasons = (f"{count} of its {total} linear layers {reason}" for reason, count in obstacles.items())
    return running > 0, "; ".join(reasons) or None
