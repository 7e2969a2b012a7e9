"""The workloads of `kernels benchmark`. The Hub gets this file alone, so it imports nothing of ours.

The runner compares `self.out` with the result of `verify_*`, which it also times as the peer, and allows an
absolute error of 0.01. bf16 rounds by more than that, so the inputs are fp16, and bounded. The CPU gets tiny
sizes, to check this script.
"""

import torch
from kernels.benchmark import Benchmark
from torch import Tensor
from torch.nn import functional

EPS = 1e-6


def _uniform(device: str, *shape: int, bound: float = 1.0) -> Tensor:
    return torch.empty(shape, device=device, dtype=torch.float16).uniform_(-bound, bound)


def _weight(device: str, features: int, depth: int) -> Tensor:
    return _uniform(device, features, depth, bound=depth**-0.5)


def _queries(device: str, *shape: int) -> Tensor:
    """Large, so that a few keys decide each result: an even mean of thousands would pass for zero."""
    return _uniform(device, *shape, bound=8)


def _stock_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    grouped = q.shape[1] != k.shape[1]
    return functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=grouped).transpose(
        1, 2
    )


class LTXVideo(Benchmark):
    """A block of the 2B model at 49 frames, with guidance."""

    seed = 0

    def setup(self) -> None:
        device = self.device
        tokens, heads = (8, 2) if device == "cpu" else (2688, 32)
        width = 64 * heads
        self.x, self.residual = (_uniform(device, 2, tokens, width) for _ in range(2))
        self.scale, self.shift, self.gate = (_uniform(device, 2, 1, width) for _ in range(3))
        self.q = _queries(device, 2, tokens, heads, 64)
        self.k, self.v = (_uniform(device, 2, tokens, heads, 64) for _ in range(2))
        self.up = _weight(device, 4 * width, width), _uniform(device, 4 * width)
        self.down = _weight(device, width, 4 * width), _uniform(device, width)
        self.hidden = _uniform(device, 2, tokens, 4 * width)

    def benchmark_adaln(self) -> None:
        self.out = self.kernel.adaln(self.x, self.scale, self.shift, eps=EPS)

    def verify_adaln(self) -> Tensor:
        return functional.rms_norm(self.x, self.x.shape[-1:], eps=EPS) * (1 + self.scale) + self.shift

    def benchmark_attention(self) -> None:
        self.out = self.kernel.attention(self.q, self.k, self.v)

    def verify_attention(self) -> Tensor:
        return _stock_attention(self.q, self.k, self.v)

    def benchmark_linear_gelu(self) -> None:
        self.out = self.kernel.linear(self.x, *self.up, activation="gelu_tanh")

    def verify_linear_gelu(self) -> Tensor:
        return functional.gelu(functional.linear(self.x, *self.up), approximate="tanh")

    def benchmark_linear_gated(self) -> None:
        self.out = self.kernel.linear(self.hidden, *self.down, gate=self.gate, residual=self.residual)

    def verify_linear_gated(self) -> Tensor:
        return torch.addcmul(self.residual, self.gate, functional.linear(self.hidden, *self.down))


class LlamaPrefill(Benchmark):
    """A layer of Llama-3-8B on a prompt."""

    seed = 0
    tokens = keys = 4096

    def setup(self) -> None:
        device = self.device
        tokens, keys, kv_heads = (
            (min(self.tokens, 8), 8, 1) if device == "cpu" else (self.tokens, self.keys, 8)
        )
        width, inner = 512 * kv_heads, 1792 * kv_heads
        self.x, self.norm_weight = _uniform(device, 1, tokens, width), _uniform(device, width)
        self.heads = self.x.view(1, tokens, -1, 128)
        angles = _uniform(device, 1, tokens, 1, 64, bound=torch.pi).tile(2)
        self.cos, self.sin = angles.cos(), angles.sin()
        self.q = _queries(device, *self.heads.shape)
        self.k, self.v = (_uniform(device, 1, keys, kv_heads, 128) for _ in range(2))
        self.gate, self.up = (_uniform(device, 1, tokens, inner) for _ in range(2))
        self.down = _weight(device, width, inner)

    def benchmark_rmsnorm(self) -> None:
        self.out = self.kernel.rmsnorm(self.x, self.norm_weight, EPS)

    def verify_rmsnorm(self) -> Tensor:
        return functional.rms_norm(self.x, self.x.shape[-1:], self.norm_weight, EPS)

    def benchmark_rope(self) -> None:
        self.out = self.kernel.rope(self.heads, self.cos, self.sin)

    def verify_rope(self) -> Tensor:
        first, second = self.heads.chunk(2, dim=-1)
        return self.heads * self.cos + torch.cat([-second, first], dim=-1) * self.sin

    def benchmark_attention(self) -> None:
        self.out = self.kernel.attention(self.q, self.k, self.v, causal=True)

    def verify_attention(self) -> Tensor:
        # PyTorch's causal mask would show a lone query the first key only.
        return _stock_attention(self.q, self.k, self.v, causal=self.tokens > 1)

    def benchmark_swiglu(self) -> None:
        self.out = self.kernel.swiglu(self.gate, self.up)

    def verify_swiglu(self) -> Tensor:
        return functional.silu(self.gate) * self.up

    def benchmark_linear(self) -> None:
        self.out = self.kernel.linear(self.up, self.down)

    def verify_linear(self) -> Tensor:
        return functional.linear(self.up, self.down)


class LlamaDecode(LlamaPrefill):
    """The same layer on one new token."""

    tokens, keys = 1, 8192
