"""The INT8 kernels beside ours in other precisions, and the sm_80 GEMMs, forced, beside PyTorch's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from . import attention, linear
from .case import Case, Result, Setting, require_close
from .timing import alternate, graph_timer

ATTENTION = [
    attention.Shape(1, 32, 32, 13376, 13376, 128),
    attention.Shape(2, 32, 32, 13376, 13376, 64),
    attention.Shape(1, 32, 8, 16384, 16384, 128, "causal"),
]
# Where the choice between 8 and 16 bits could go either way.
EDGES = [
    attention.Shape(2, 32, 32, 2688, 2688, 64),
    attention.Shape(1, 24, 24, 2048, 2048, 128),
    attention.Shape(1, 24, 24, 4608, 4608, 128),
    attention.Shape(1, 32, 8, 4096, 4096, 128, "causal"),
]
GEMMS = [linear.Shape(13376, 4096, 4096), linear.Shape(5376, 8192, 2048), linear.Shape(5376, 2048, 8192)]


def _race(
    setting: Setting, arch: int, flops: float, repeats: int, **calls: Callable[[], Tensor]
) -> Callable[[], Result]:
    """The first call after ours is the peer. The inputs are too large for L2, so one set does."""

    def measure() -> Result:
        with setting.kernels.dispatch.arch.force(arch):
            timers = {name: graph_timer(call, [()] * repeats, setting.device) for name, call in calls.items()}
            seconds, spread = alternate(timers, rounds=8 if repeats == 1 else 2)
        return Result(seconds, tuple(calls)[1:2], spread, flops=flops)

    return measure


def _attention(shape: attention.Shape, arch: int, setting: Setting, repeats: int = 1) -> Callable[[], Result]:
    """Quantising is timed."""
    shape = shape._replace(heads=2, kv_heads=1, queries=8, keys=8) if setting.tiny else shape
    bf16 = functools.partial(
        setting.kernels.attention, *shape.inputs(setting.device)[:3], causal=shape.form == "causal"
    )
    ours = functools.partial(bf16, int8=True)
    with setting.kernels.dispatch.arch.force(arch):
        require_close(ours(), bf16(), 0.05)
    return _race(setting, arch, shape.flops, repeats, ours=ours, bf16=bf16)


def _gemm(shape: linear.Shape, peer: str, setting: Setting) -> Callable[[], Result]:
    """With scales and a bias, of which `torch._int_mm` has neither. Quantising is not timed."""
    shape = linear.Shape(32, 16, 64) if setting.tiny else shape
    x, weight, bias, _, _ = shape.inputs(setting.device)
    formats, arch = setting.kernels.ops.quantized, 0 if peer == "fp8" else 80

    def in_format(format: Any) -> functools.partial[Tensor]:
        operands = (*format.quantize(x)[:2], *format.quantize(weight)[:2], bias)
        return functools.partial(format.linear, *operands, 0, *(None,) * 5, False)

    cublas = functools.partial(shape.unfused, x, weight, bias, None, None)
    if peer == "cublas":
        ours, theirs = functools.partial(setting.kernels.linear, x, weight, bias), cublas
    elif peer == "fp8":
        ours, theirs = in_format(formats.INT8), in_format(formats.FP8)
    else:
        rows, columns = (formats.INT8.quantize(each)[0].flatten(0, -2) for each in (x, weight))
        ours, theirs = in_format(formats.INT8), functools.partial(torch._int_mm, rows, columns.T)
    with setting.kernels.dispatch.arch.force(arch):
        require_close(ours(), cublas(), 2**-7 if peer == "cublas" else 0.02)
    return _race(setting, arch, shape.flops, 1, ours=ours, **{peer: theirs})


def cases() -> Iterator[Case]:
    for shape in ATTENTION + EDGES:
        yield Case(f"int8 attention {shape}", functools.partial(_attention, shape, 0))
    for shape in ATTENTION[:2]:  # half a second at a time, so that the card is at its power limit
        yield Case(
            f"int8 attention sustained {shape}", functools.partial(_attention, shape, 0, repeats=25), 8
        )
    for shape in ATTENTION[:2] + EDGES[1:3]:
        yield Case(f"int8 attention sm_80 {shape}", functools.partial(_attention, shape, 80))
    for name, peer in (("int8 gemm", "fp8"), ("int8 gemm sm_80", "int_mm"), ("linear sm_80", "cublas")):
        for sizes in GEMMS:
            yield Case(f"{name} {sizes}", functools.partial(_gemm, sizes, peer))
