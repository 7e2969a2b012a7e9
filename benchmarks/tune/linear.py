"""The Hopper product as a subject of the tuning tool."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torch import Tensor

from ..linear import Shape
from .subject import Launch, judge

ORACLE_TOKEN_STEP = 37


class Linear:
    def __init__(self, kernel: str, shape: str) -> None:
        self.shape = Shape.parse(shape)
        self.harness = Path(__file__).with_suffix(".cu")
        self.macros: dict[str, int] = {}
        self.label = f"{kernel} {self.shape}"
        self.peer_name = "cublas"
        self.flops, self.bytes = self.shape.flops, self.shape.bytes

    def inputs(self) -> tuple[Any, ...]:
        return self.shape.inputs("cuda")

    def ours(self, launch: Launch, *inputs: Any) -> Tensor:
        out = inputs[0].new_empty(*inputs[0].shape[:2], self.shape.features)
        launch([*inputs, out], [*self.shape[:3], self.shape.form == "gelu"])
        return out

    def peer(self, *inputs: Any) -> Tensor:
        return self.shape.unfused(*inputs)

    def fault(self, result: Tensor, *inputs: Any) -> str | None:
        rows = (slice(None), slice(None, None, ORACLE_TOKEN_STEP))
        sampled = [each if each is None or each.dim() < 3 else each[rows] for each in inputs]
        exact = self.peer(*(None if each is None else each.double() for each in sampled))
        return judge(result, self.peer(*inputs), exact, rows)
