"""A benchmark and its result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import ModuleType

import torch


@dataclass(frozen=True)
class Setting:
    kernels: ModuleType
    device: str  # "cpu" runs tiny sizes, to check the scripts

    @property
    def tiny(self) -> bool:
        return self.device == "cpu"


@dataclass
class Result:
    seconds: dict[str, float]  # "ours" and every other contender
    peers: tuple[str, ...]  # the contenders to beat; the fastest of them counts
    spread: float  # of our samples: interquartile range over median
    ceiling: str | None = None  # the contender that shows the hardware's limit
    flops: float | None = None
    variants: Sequence[str] = ()  # further contenders to show beside the peer
    peak_bytes: dict[str, int] = field(default_factory=dict)
    tokens: int | None = None  # generated in one call
    first_call_extra: float | None = None  # the seconds that our first call takes over a later one

    @property
    def peer(self) -> str:
        return min((name for name in self.peers if name in self.seconds), key=self.seconds.__getitem__)

    def speedup(self, over: str) -> float:
        return self.seconds[over] / self.seconds["ours"]


# Builds and compiles, possibly beside other cases, and returns the step that needs the GPU alone.
Prepare = Callable[[Setting], Callable[[], Result]]


@dataclass(frozen=True)
class Case:
    name: str
    prepare: Prepare
    gigabytes: int = 0  # a model's GPU memory at its peak, estimated with room to spare; ops give none


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


def require_close(actual: torch.Tensor, expected: torch.Tensor, limit: float) -> None:
    error = relative_error(actual, expected)
    if not error <= limit:
        raise AssertionError(f"wrong result: relative error {error:.3g}, limit {limit:.3g}")
