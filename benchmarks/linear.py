"""GEMMs with a bias in bf16: plain beside cuBLAS, and with each epilogue beside our plain one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .case import Case, Result, Setting, require_close
from .timing import alternate, alternate_with_copy, graph_timer, input_sets

FORMS = ("gelu", "gated")


class Shape(NamedTuple):
    m: int
    n: int
    k: int
    form: str = ""  # "gelu", or "gated" for a gate per sample and a residual

    def __str__(self) -> str:
        return ",".join(map(str, self)).rstrip(",")

    @classmethod
    def parse(cls, text: str) -> Shape:
        words = text.split(",")
        form = words.pop() if words[-1] in FORMS else ""
        sizes = [int(word) if word.isdigit() else 0 for word in words]
        if len(sizes) != 3 or not all(sizes) or sizes[1] % 8 or sizes[2] % 8:
            raise ValueError(
                f"shape must be M,N,K[,gelu|gated], with N and K in multiples of 8, got {text!r}"
            )
        return cls(sizes[0], sizes[1], sizes[2], form)

    @property
    def samples(self) -> int:
        return 1 if self.m % 2 else 2

    @property
    def flops(self) -> float:
        return 2 * self.m * self.n * self.k

    @property
    def bytes(self) -> int:
        return 2 * (self.m * self.k + self.n * self.k + self.m * self.n)

    def inputs(self, device: str) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
        new = functools.partial(torch.randn, device=device, dtype=torch.bfloat16)
        rows, n, gated = (self.samples, self.m // self.samples), self.n, self.form == "gated"
        return (
            new(*rows, self.k),
            new(n, self.k) / self.k**0.5,
            new(n),
            new(self.samples, 1, n) if gated else None,
            new(*rows, n) if gated else None,
        )

    def unfused(
        self, x: Tensor, weight: Tensor, bias: Tensor, gate: Tensor | None, residual: Tensor | None
    ) -> Tensor:
        return self.finish(functional.linear(x, weight, bias), gate, residual)

    def finish(self, out: Tensor, gate: Tensor | None, residual: Tensor | None) -> Tensor:
        if gate is not None and residual is not None:
            return torch.addcmul(residual, gate, out)
        return functional.gelu(out, approximate="tanh") if self.form == "gelu" else out


SHAPES = [
    Shape(5376, 2048, 2048),
    Shape(5376, 6144, 2048),
    Shape(5376, 8192, 2048),
    Shape(5376, 2048, 8192),
    Shape(16128, 8192, 2048),
    Shape(8192, 8192, 8192),
]
EPILOGUES = [
    Shape(5376, 8192, 2048, "gelu"),
    Shape(5376, 2048, 2048, "gated"),
    Shape(5376, 2048, 8192, "gated"),
]
# Llama-3-8B's, in decoding.
GEMVS = [Shape(m, n, k) for m in (1, 8, 16) for n, k in ((4096, 4096), (28672, 4096), (4096, 14336))]
# Where the choice between our kernel and PyTorch's could go either way.
EDGES = [Shape(1000, 4096, 4096), Shape(1024, 2048, 2048)]
# Llama-3-8B's, at a large batch and in a short prefill.
SMALL = [
    Shape(m, n, k)
    for n, k in ((4096, 4096), (14336, 4096), (4096, 14336))
    for m in (17, 32, 64, 128, 256, 512, 1024)
]


def _prepare(shape: Shape, setting: Setting) -> Callable[[], Result]:
    device, linear = setting.device, setting.kernels.linear
    is_gemv = shape in GEMVS
    if setting.tiny:
        shape = Shape(8, 16, 16, shape.form)

    def ours(x: Tensor, weight: Tensor, bias: Tensor, gate: Tensor | None, residual: Tensor | None) -> Tensor:
        activation = "gelu_tanh" if shape.form == "gelu" else None
        return linear(x, weight, bias, activation=activation, gate=gate, residual=residual)

    calls: dict[str, Callable[..., Tensor]] = {"ours": ours, "cublas": shape.unfused}
    if shape.form:
        calls["plain"] = lambda *inputs: linear(*inputs[:3])
    inputs = shape.inputs(device)
    require_close(ours(*inputs), shape.unfused(*inputs), 2**-7)

    def measure() -> Result:
        sets = input_sets(lambda: shape.inputs(device), shape.bytes, device)
        timers = {name: graph_timer(call, sets, device) for name, call in calls.items()}
        if is_gemv:
            seconds, spread = alternate_with_copy(timers, shape.bytes, len(sets), device)
            return Result(seconds, ("cublas",), spread, "copy")
        seconds, spread = alternate(timers, 24)
        return Result(seconds, ("cublas",), spread, "plain" if shape.form else None, shape.flops)

    return measure


def cases() -> Iterator[Case]:
    for shape in SHAPES + EPILOGUES + GEMVS + EDGES:
        yield Case(f"linear {shape}", functools.partial(_prepare, shape))
    for shape in SMALL:
        yield Case(f"linear small {shape}", functools.partial(_prepare, shape))
