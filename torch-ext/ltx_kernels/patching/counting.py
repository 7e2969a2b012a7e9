"""Counts a run's ops at the dispatcher, so that the patches carry no counters."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .._ops import ops
from .marks import PatchMark

# PyTorch's ops for work that we have kernels for. Inference mode shows them whole, other modes taken apart:
# a norm in steps has one rsqrt, and attention in steps one softmax.
_OPS_OF_WORK = {
    "product": "linear mm addmm addmm_ _addmm_activation",
    "attention": "softmax _softmax _safe_softmax",
    "norm": "rms_norm _fused_rms_norm layer_norm native_layer_norm group_norm native_group_norm rsqrt rsqrt_",
    "activation": "gelu silu silu_",
}
_WORK = {name: work for work, names in _OPS_OF_WORK.items() for name in names.split()}


@dataclass
class Counts:
    kernels: Counter[str] = field(default_factory=Counter)  # our ops, by name
    fallbacks: Counter[str] = field(default_factory=Counter)  # PyTorch's inside patched modules, by work

    def __str__(self) -> str:
        return f"{_line('Kernels', self.kernels)}\n{_line('Fallbacks to PyTorch', self.fallbacks)}"


def _line(title: str, counts: Counter[str]) -> str:
    parts = ", ".join(f"{name} {count}" for name, count in counts.most_common())
    return f"{title}: {sum(counts.values())}" + (f" ({parts})." if parts else ".")


class _CountingMode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, counts: Counts) -> None:
        super().__init__()
        self._counts = counts

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.__name__.partition(".")[0]
        if op.namespace == ops.name:
            self._counts.kernels[name] += 1
        else:
            work = "attention" if "attention" in name else _WORK.get(name)
            if work is not None and self._is_inside_a_patch():
                self._counts.fallbacks[work] += 1
        return op(*args, **(kwargs or {}))

    def _is_inside_a_patch(self) -> bool:
        frame = inspect.currentframe()
        while frame is not None and frame.f_code is not PatchMark.run.__code__:
            frame = frame.f_back
        return frame is not None


@contextmanager
def counting() -> Iterator[Counts]:
    counts = Counts()
    # A compiled graph has no Python frames to tell a patched module's ops from the others.
    with torch.compiler.set_stance("force_eager"), _CountingMode(counts):
        yield counts
