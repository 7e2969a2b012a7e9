from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional


def _gelu(x: Tensor, tanh: bool) -> Tensor:
    return torch.ops.aten.gelu(x.float(), approximate="tanh" if tanh else "none")


def gelu(x: Tensor, tanh: bool) -> Tensor:
    return _gelu(x, tanh).to(x.dtype)


def geglu(x: Tensor, tanh: bool) -> Tensor:
    half = x.shape[-1] // 2
    return (x[..., :half].float() * _gelu(x[..., half:], tanh)).to(x.dtype)


def silu(x: Tensor) -> Tensor:
    return functional.silu(x.float()).to(x.dtype)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return (functional.silu(gate.float()) * up.float()).to(gate.dtype)
