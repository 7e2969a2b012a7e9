"""The probes of the backward kernels. Their peer is what they replace: a forward pass again, then back."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ..ops import activations, norms, rope
from . import stock
from .stock import EPS
from .trial import Probe


def _recomputed(forward: Callable[..., Tensor], trained: int) -> Callable[..., tuple[Tensor, ...]]:
    """From the result's gradient and the inputs to the gradients of the first few of those."""

    @torch.enable_grad()
    def gradients(grad: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        leaves = [each.detach().requires_grad_() for each in inputs[:trained]]
        return torch.autograd.grad(forward(*leaves, *inputs[trained:]), leaves, grad)

    return gradients


@torch.no_grad()
def _rmsnorm(grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    return norms.norm_backward(grad, None, x, weight, None, EPS, False, 0b1)[:2]


@torch.no_grad()
def _adaln(grad: Tensor, x: Tensor, scale: Tensor, shift: Tensor) -> tuple[Tensor, ...]:
    found = norms.adaln_backward(
        grad, None, x, None, None, None, scale, None, shift, None, None, EPS, True, 0b10100
    )
    return found[1], found[4], found[6]


def _stock_adaln(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], eps=EPS) * (1 + scale) + shift


PROBES = (
    Probe(
        "backward",
        "RMSNorm",
        lambda new: (*new(2, 4096, 4096), new(4096)),
        _rmsnorm,
        _recomputed(stock.rmsnorm, 2),
    ),
    Probe(
        "backward",
        "LayerNorm and modulation",
        lambda new: (*new(2, 2, 2688, 2048), *new(2, 2, 1, 2048)),
        _adaln,
        _recomputed(_stock_adaln, 3),
    ),
    Probe(
        "backward",
        "RoPE",
        lambda new: (*new(2, 1, 4096, 32, 128), *new(2, 1, 4096, 1, 128)),
        torch.no_grad()(lambda grad, _, cos, sin: rope.rope_backward(grad, cos, sin, False)),
        _recomputed(stock.rope, 1),
    ),
    Probe(
        "backward",
        "SwiGLU",
        lambda new: tuple(new(3, 1024, 14336)),
        torch.no_grad()(activations.swiglu_backward),
        _recomputed(lambda gate, up: functional.silu(gate) * up, 2),
    ),
)
