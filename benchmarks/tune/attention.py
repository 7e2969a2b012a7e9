"""The attention kernels as subjects of the tuning tool."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..attention import Shape
from .subject import Launch, judge

KERNELS = ("wgmma", "mma", "decode")
MAX_SPLITS = 64
ORACLE_QUERIES = 64


class Attention:
    def __init__(self, kernel: str, shape: str) -> None:
        self.shape = Shape.parse(shape)
        self.kernel = kernel
        self.harness = Path(__file__).with_suffix(".cu")
        head_dim = self.shape[5]
        self.macros = {
            f"KERNEL_{kernel}": 1,
            "HEAD_DIM": max(64, 1 << (head_dim - 1).bit_length()),
            "KEY_BIAS": int(self.shape.form == "bias"),
        }
        self.label = f"{kernel} {self.shape}"
        self.peer_name = "flash2" if kernel == "mma" else "cudnn"
        self.has_cutile = kernel != "decode"
        self.flops, self.bytes = self.shape.flops, self.shape.bytes

    def inputs(self) -> tuple[Any, ...]:
        return self.shape.inputs("cuda")

    def ours(self, launch: Launch, *inputs: Any) -> Tensor:
        q = inputs[0]
        out = torch.empty_like(q)
        workspace = (
            q.new_empty(2 * MAX_SPLITS * q.numel(), dtype=torch.float32) if self.kernel == "decode" else None
        )
        launch([*inputs, out, workspace], [*self.shape[:6], self.shape.form == "causal"])
        return out

    def peer(self, *inputs: Any) -> Tensor:
        return self.shape.run_peer(self.peer_name, *inputs)

    def cutile(self, *inputs: Any) -> Tensor:
        from ..cutile.attention import attention

        return attention(*inputs, causal=self.shape.form == "causal")

    def fault(self, result: Tensor, *inputs: Any) -> str | None:
        shape, (q, k, v, bias) = self.shape, inputs
        rows = torch.linspace(
            0, shape.queries - 1, min(shape.queries, ORACLE_QUERIES), device=q.device
        ).long()
        grouped = q[:, rows].double().unflatten(2, (shape.kv_heads, -1))
        scores = torch.einsum("bqhgd,bkhd->bhgqk", grouped, k.double()) / math.sqrt(q.shape[-1])
        if bias is not None:
            scores += bias[:, None]
        if shape.form == "causal":
            later = torch.arange(shape.keys, device=q.device) > rows[:, None] + shape.keys - shape.queries
            scores.masked_fill_(later, -math.inf)
        exact = torch.einsum("bhgqk,bkhd->bqhgd", scores.softmax(-1), v.double()).flatten(2, 3)
        return judge(result, self.peer(*inputs), exact, (slice(None), rows))
