"""FP8 GEMMs with a bias and row scales, beside `torch._scaled_mm`. Quantising the inputs is not timed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .case import Case, Result, Setting, require_close
from .linear import EPILOGUES, SHAPES, Shape
from .timing import alternate, graph_timer, input_sets

GELU_TANH = 2


def _quantized(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = rows.abs().amax(-1).float() / 448
    return (rows / scales[..., None]).to(torch.float8_e4m3fn), scales


def inputs(shape: Shape, device: str) -> tuple[Any, ...]:
    """(x, its scales, weight, its scales, bias, gate, residual)"""
    x, weight, *others = shape.inputs(device)
    return (*_quantized(x), *_quantized(weight), *others)


def unfused(shape: Shape, *tensors: Any, fast: bool = True) -> Tensor:
    x, x_scales, weight, weight_scales, bias, gate, residual = tensors
    rows, scales = x.flatten(0, 1), (x_scales.view(-1, 1), weight_scales[None])
    if x.is_cuda:
        out = torch._scaled_mm(rows, weight.T, *scales, bias, out_dtype=bias.dtype, use_fast_accum=fast)
    else:
        out = (rows.float() @ weight.T.float() * scales[0] * scales[1] + bias).to(bias.dtype)
    return shape.finish(out.unflatten(0, x.shape[:2]), gate, residual)


def _prepare(shape: Shape, setting: Setting) -> Callable[[], Result]:
    device, linear_fp8 = setting.device, setting.kernels.ops.quantized.FP8.linear
    if setting.tiny:
        shape = Shape(8, 16, 16, shape.form)

    def ours(*tensors: Any) -> Tensor:
        *operands, gate, residual = tensors
        return linear_fp8(
            *operands, GELU_TANH * (shape.form == "gelu"), gate, None, residual, None, None, False
        )

    calls: dict[str, Callable[..., Tensor]] = {
        "ours": ours,
        "scaled_mm": functools.partial(unfused, shape, fast=False),
        "scaled_mm fast": functools.partial(unfused, shape),
    }
    tensors = inputs(shape, device)
    require_close(ours(*tensors), unfused(shape, *tensors), 2**-7)

    def measure() -> Result:
        sets = input_sets(lambda: inputs(shape, device), shape.bytes // 2, device)
        seconds, spread = alternate(
            {name: graph_timer(call, sets, device) for name, call in calls.items()}, 24
        )
        return Result(seconds, ("scaled_mm", "scaled_mm fast"), spread, flops=shape.flops)

    return measure


def cases() -> Iterator[Case]:
    for shape in SHAPES + EPILOGUES:
        yield Case(f"fp8 gemm {shape}", functools.partial(_prepare, shape))
