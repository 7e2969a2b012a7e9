"""Runs one probe beside PyTorch, judges its result, and times the two."""

from __future__ import annotations

import math
import operator
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dispatch import paths

MAX_CPU_SIDE = 128
ROUNDS = 20
FLUSH_BYTES = 2**28  # more than any L2 cache


class Draw(NamedTuple):
    """Makes a probe's random inputs. On the CPU it cuts their long sides short."""

    device: torch.device
    dtype: torch.dtype

    def __call__(self, *shape: int) -> Tensor:
        if self.device.type == "cpu":
            shape = tuple(min(side, MAX_CPU_SIDE) for side in shape)
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def weight(self, *shape: int) -> Tensor:
        values = self(*shape)
        return values / math.sqrt(values.shape[-1])


class Probe(NamedTuple):
    path: str  # optional if `paths.PROVEN_ON` has it
    name: str
    inputs: Callable[[Draw], Sequence[Tensor]]
    ours: Callable[..., Any]  # from the inputs to a tensor, or several
    stock: Callable[..., Any]  # the same in plain PyTorch, for any dtype
    judged: Callable[[Any], Any] = lambda result: result  # what is compared of a result; not timed
    dtypes: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float16)  # all are checked, the first is timed
    only_on: int | None = None  # a compute capability's major number
    tolerance: float = 0.0  # the relative error that 8 bits may add to that of a peer in 16


class Wrong(Exception):
    pass


class _Errors(NamedTuple):
    largest: float
    relative: float  # in L2

    @classmethod
    def of(cls, result: Tensor, exact: Tensor) -> _Errors:
        difference = result.to(exact.dtype) - exact
        return cls(difference.abs().max().item(), (difference.norm() / exact.norm()).item())


class _Case:
    """A probe in one dtype. Making it runs PyTorch's kernels alone."""

    def __init__(self, probe: Probe, new: Draw) -> None:
        self._probe, self._dtype = probe, new.dtype
        self.inputs = probe.inputs(new)
        wide = torch.float64 if new.dtype == torch.float32 else torch.float32
        self._exact = self._results(probe.stock, [each.to(wide) for each in self.inputs])
        self._usual = self._results(probe.stock, self.inputs)

    def _results(self, call: Callable[..., Any], inputs: Sequence[Tensor]) -> list[Tensor]:
        result = self._probe.judged(call(*inputs))
        return [result] if isinstance(result, Tensor) else list(result)

    def check(self) -> tuple[float, float]:
        """Our relative error and PyTorch's, in the first result."""
        poison = [torch.full_like(each, math.nan) for each in self._usual]
        del poison  # our outputs are likely to get these blocks
        ours = self._results(self._probe.ours, self.inputs)
        kinds, wanted = ([(each.shape, each.dtype) for each in results] for results in (ours, self._usual))
        if kinds != wanted:
            raise Wrong(f"got {kinds} where PyTorch gives {wanted}")
        errors = [self._judge(*each) for each in zip(ours, self._usual, self._exact)]
        return errors[0]

    def _judge(self, result: Tensor, usual: Tensor, exact: Tensor) -> tuple[float, float]:
        ours, theirs = _Errors.of(result, exact), _Errors.of(usual, exact)
        eps, top = torch.finfo(result.dtype).eps, exact.abs().max().item()
        ulp, noise = eps * 2.0 ** (math.frexp(top)[1] - 1), 8 * torch.finfo(torch.float32).eps
        # The first limit finds one bad value; the second, a small error in many.
        limits = 2 * theirs.largest + ulp + noise * top, 2 * theirs.relative + eps / 2 + noise
        lossy = 2 * self._probe.tolerance * top, self._probe.tolerance
        for kind, error, limit in zip(_Errors._fields, ours, map(operator.add, limits, lossy)):
            if not error <= limit:
                raise Wrong(f"{kind} error {error:.2g} in {self._dtype}, where {limit:.2g} is allowed")
        return ours.relative, theirs.relative


class Trial:
    def __init__(self, probe: Probe, device: torch.device) -> None:
        """Does PyTorch's part, so that what goes wrong here is not held against our kernels."""
        torch.manual_seed(0)
        lacks_bfloat16 = device.type == "cuda" and paths.major(device) < 8
        dtypes = [each for each in probe.dtypes if not (lacks_bfloat16 and each == torch.bfloat16)]
        self._cases = [_Case(probe, Draw(device, dtype)) for dtype in dtypes]
        self._probe, self._device = probe, device

    def run(self) -> tuple[tuple[float, float], tuple[float, float] | None]:
        """The errors and, on a GPU, the seconds: each ours, then PyTorch's."""
        with paths.force(*paths.PROVEN_ON):
            errors = [case.check() for case in self._cases]
            if self._device.type != "cuda":
                return errors[0], None
            return errors[0], race(self._probe.ours, self._probe.stock, self._cases[0].inputs)


def race(
    ours: Callable[..., Any], stock: Callable[..., Any], inputs: Sequence[Tensor]
) -> tuple[float, float]:
    """The median seconds of each. The order turns every round: a warm card is a slower card."""
    flush = inputs[0].new_empty(FLUSH_BYTES, dtype=torch.uint8)
    turns: list[tuple[Callable[..., Any], list[Any]]] = [(ours, []), (stock, [])]
    for turn in range(ROUNDS):
        for call, spans in reversed(turns) if turn % 2 else turns:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            flush.zero_()  # it also keeps the GPU busy while Python launches the call
            start.record()
            call(*inputs)
            end.record()
            spans.append((start, end))
    torch.cuda.synchronize()
    first, second = (statistics.median(start.elapsed_time(end) for start, end in spans) for _, spans in turns)
    return first / 1e3, second / 1e3
