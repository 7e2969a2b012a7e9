"""The GEMMs as subjects of the tuning tool."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torch import Tensor

from .. import fp8
from ..linear import Shape
from .subject import Launch, judge

ORACLE_ROWS = (slice(None), slice(None, None, 37))


class Linear:
    def __init__(self, kernel: str, shape: str) -> None:
        self.shape = Shape.parse(shape)
        self.m, self.n, self.k = self.shape[:3]
        self.harness = Path(__file__).with_suffix(".cu")
        self.macros = {f"KERNEL_{kernel}": 1}
        self.label = f"{kernel} {self.shape}"
        self.peer_name = "cublas"
        self.has_cutile = kernel == "linear"
        self.sizes = [self.m, self.n, self.k, self.shape.form == "gelu", self.shape.samples]
        self.flops, self.bytes = self.shape.flops, self.shape.bytes

    def inputs(self) -> tuple[Any, ...]:
        return self.shape.inputs("cuda")

    def ours(self, launch: Launch, *inputs: Any) -> Tensor:
        out = inputs[0].new_empty(*inputs[0].shape[:2], self.n)
        launch([*inputs, out], self.sizes)
        return out

    def peer(self, *inputs: Any) -> Tensor:
        return self.shape.unfused(*inputs)

    def cutile(self, *inputs: Any) -> Tensor:
        from ..cutile.linear import linear

        return linear(*inputs, gelu=self.shape.form == "gelu")

    def exact(self, *inputs: Any) -> Tensor:
        sampled = [each if each is None or each.dim() < 3 else each[ORACLE_ROWS] for each in inputs]
        wide: list[Any] = [None if each is None else each.double() for each in sampled]
        return self.shape.unfused(*wide)

    def fault(self, result: Tensor, *inputs: Any) -> str | None:
        return judge(result, self.peer(*inputs), self.exact(*inputs), ORACLE_ROWS)


class Fp8Linear(Linear):
    def __init__(self, kernel: str, shape: str) -> None:
        super().__init__(kernel, shape)
        if self.k % 16 or self.n % 16:
            raise ValueError(f"shape must have N and K in multiples of 16, got {shape!r}")
        self.peer_name = "scaled_mm"
        self.bytes = self.shape.bytes // 2 + self.m * self.n

    def inputs(self) -> tuple[Any, ...]:
        return fp8.inputs(self.shape, "cuda")

    def ours(self, launch: Launch, *inputs: Any) -> Tensor:
        x, x_scales, weight, weight_scales, bias, *others = inputs
        out = bias.new_empty(*x.shape[:2], self.n)
        launch([x, weight, bias, *others, out, x_scales, weight_scales], self.sizes)
        return out

    def peer(self, *inputs: Any) -> Tensor:
        return fp8.unfused(self.shape, *inputs)

    def exact(self, *inputs: Any) -> Tensor:
        x, x_scales, weight, weight_scales, *others = inputs
        return super().exact(
            x.double() * x_scales[..., None], weight.double() * weight_scales[:, None], *others
        )
