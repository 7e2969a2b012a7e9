"""Attention in bf16, beside PyTorch's cuDNN backend; the sm_80 kernel, forced, beside FlashAttention 2."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .case import Case, Result, Setting, require_close
from .timing import alternate, graph_timer, input_sets

BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash2": SDPBackend.FLASH_ATTENTION}


class Shape(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    head_dim: int
    form: str = ""  # "causal", or "bias" for an additive mask over the keys

    def __str__(self) -> str:
        return ",".join(map(str, self)).rstrip(",")

    @classmethod
    def parse(cls, text: str) -> Shape:
        words = text.split(",")
        form = words.pop() if words[-1] in ("causal", "bias") else ""
        if len(words) != 6 or not all(word.isdigit() and int(word) for word in words):
            raise ValueError(
                f"shape must be batch,heads,kv_heads,queries,keys,head_dim[,causal|bias], got {text!r}"
            )
        batch, heads, kv_heads, queries, keys, head_dim = map(int, words)
        return cls(batch, heads, kv_heads, queries, keys, head_dim, form)

    @property
    def flops(self) -> float:
        return (
            (2 if self.form == "causal" else 4)
            * self.batch
            * self.heads
            * self.queries
            * self.keys
            * self.head_dim
        )

    @property
    def bytes(self) -> int:
        return 4 * self.batch * self.head_dim * (self.heads * self.queries + self.kv_heads * self.keys)

    def inputs(self, device: str) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        new = functools.partial(torch.randn, device=device, dtype=torch.bfloat16)
        k, v = (new(self.batch, self.keys, self.kv_heads, self.head_dim) for _ in range(2))
        bias = -10000 * (new(self.batch, 1, 1, self.keys) > 0).bfloat16() if self.form == "bias" else None
        return new(self.batch, self.queries, self.heads, self.head_dim), k, v, bias

    def run_peer(self, backend: str, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        with sdpa_kernel(BACKENDS[backend] if q.is_cuda else SDPBackend.MATH):
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, bias, is_causal=self.form == "causal", enable_gqa=self.heads != self.kv_heads
            ).transpose(1, 2)


PREFILL = [
    Shape(2, 32, 32, 2688, 2688, 64),
    Shape(2, 32, 32, 8064, 8064, 64),
    Shape(1, 32, 32, 8064, 8064, 128),
    Shape(1, 32, 8, 4096, 4096, 128, "causal"),
    Shape(1, 32, 8, 16384, 16384, 128, "causal"),
]
OTHERS = [
    Shape(2, 32, 32, 8064, 128, 64, "bias"),
    Shape(1, 32, 8, 1, 8192, 128),
    Shape(32, 32, 8, 1, 4096, 128),
]
# Where the choice between our kernel and PyTorch's could go either way.
EDGES = [
    Shape(2, 32, 32, 384, 384, 64),
    Shape(2, 32, 32, 2688, 128, 128, "bias"),
    Shape(1, 32, 8, 128, 128, 128, "causal"),
    Shape(1, 32, 8, 1000, 1000, 128, "causal"),
    Shape(8, 32, 8, 512, 512, 128, "causal"),
    Shape(1, 32, 8, 2048, 2048, 64, "causal"),
    Shape(1, 32, 8, 1, 512, 128),
    Shape(8, 32, 8, 1, 2048, 64),
]


def _prepare(shape: Shape, arch: int, peer: str, setting: Setting) -> Callable[[], Result]:
    device, kernels = setting.device, setting.kernels
    if setting.tiny:
        shape = shape._replace(queries=min(shape.queries, 8), keys=8)

    def ours(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
        with kernels.dispatch.arch.force(arch):
            return kernels.attention(q, k, v, mask=bias, causal=shape.form == "causal")

    theirs = functools.partial(shape.run_peer, peer)
    inputs = shape.inputs(device)
    require_close(ours(*inputs), theirs(*inputs), 2**-7)

    def measure() -> Result:
        sets = input_sets(lambda: shape.inputs(device), shape.bytes, device)
        timers = {"ours": graph_timer(ours, sets, device), peer: graph_timer(theirs, sets, device)}
        seconds, spread = alternate(timers, rounds=8)
        return Result(seconds, (peer,), spread, flops=shape.flops if shape.queries > 1 else None)

    return measure


def cases() -> Iterator[Case]:
    for shape in PREFILL + OTHERS + EDGES:
        yield Case(f"attention {shape}", functools.partial(_prepare, shape, 0, "cudnn"))
    for shape in PREFILL:
        yield Case(f"attention sm_80 {shape}", functools.partial(_prepare, shape, 80, "flash2"))
