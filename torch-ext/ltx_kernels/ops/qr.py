"""Householder QR of batches of matrices."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..reference import qr as reference
from ..reference.qr import MODES
from . import arch, checks, paths
from .registration import is_transformed, register

# A matrix that is too tall for the chip takes a launch for each column. Past these sizes, fewer than
# MIN_TALL_BATCH of them are faster in PyTorch.
MIN_TALL_BATCH = 4
MAX_HOPPER_ROWS, MAX_HOPPER_REFLECTORS = 2**18, 8192
MAX_OTHER_ROWS = 512


class Reflectors(NamedTuple):
    a: Tensor
    tau: Tensor


class Factors(NamedTuple):
    Q: Tensor
    R: Tensor


def _new(a: Tensor, *sizes: Any) -> Tensor:
    return a.new_empty((*a.shape[:-2], *sizes), dtype=torch.float32)


def _like_reflectors(a: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return _new(a, *a.shape[-2:]), _new(a, torch.sym_min(*a.shape[-2:]))


def _like_factors(a: Tensor, mode: int, *_: object) -> tuple[Tensor, Tensor]:
    rows, columns = a.shape[-2:]
    inner = rows if MODES[mode] == "complete" else torch.sym_min(rows, columns)
    q = a.new_empty(0, dtype=torch.float32) if MODES[mode] == "r" else _new(a, rows, inner)
    return q, _new(a, inner, columns)


_geqrf = register(reference.geqrf, _like_reflectors, differentiable=False)
_qr = register(reference.qr, _like_factors)


def _gradient(q: Tensor, r: Tensor, q_grad: Tensor, r_grad: Tensor) -> Tensor:
    """A's leading columns X = QU, with U square, decide Q. The others, in a wide A, are Y = QV."""
    inner = q.shape[-1]
    u, v, u_grad, v_grad = r[..., :inner], r[..., inner:], r_grad[..., :inner], r_grad[..., inner:]
    q_grad = q_grad + q @ (v @ v_grad.mT)
    terms = (u @ u_grad.mT - q_grad.mT @ q).tril()
    x_grad = torch.linalg.solve_triangular(
        u.mT, q_grad + q @ (terms + terms.tril(-1).mT), upper=False, left=False
    )
    return torch.cat([x_grad, q @ v_grad], dim=-1)


class _QrFromFactors(torch.autograd.Function):
    """Takes the gradient from Q and R. The op's own would factor the matrices again, at PyTorch's speed."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, mode: int, forced_arch: int) -> tuple[Tensor, Tensor]:
        q, r = _qr(a, mode, forced_arch)
        ctx.save_for_backward(q, r)
        ctx.mode, ctx.dtype = MODES[mode], a.dtype
        return q, r

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        q, r = ctx.saved_tensors
        with torch.autocast(q.device.type, enabled=False):
            return _gradient(q, r, *grads).to(ctx.dtype), None, None


def _is_faster_in_pytorch(a: Tensor) -> bool:
    *batch, rows, columns = a.shape
    if paths.major(a.device) == paths.HOPPER:
        is_too_tall = rows > MAX_HOPPER_ROWS or min(rows, columns) > MAX_HOPPER_REFLECTORS
    else:
        is_too_tall = rows > MAX_OTHER_ROWS
    return is_too_tall and math.prod(batch) < MIN_TALL_BATCH


def _takes_our_kernels(a: Tensor) -> bool:
    if is_transformed() or (a.is_cuda and not paths.is_forced("qr") and _is_faster_in_pytorch(a)):
        return False
    return paths.takes("qr", a.device)


def geqrf(a: Tensor) -> Reflectors:
    """As `torch.geqrf`, in fp32: R with the reflectors packed below it, and `tau`. It has no gradient."""
    checks.floating("a", a, min_dims=2)
    return Reflectors(*(_geqrf if _takes_our_kernels(a) else reference.geqrf)(a, arch.forced))


def qr(a: Tensor, mode: str = "reduced") -> Factors:
    """As `torch.linalg.qr`, in fp32; `mode` is "reduced", "complete" or "r"."""
    checks.floating("a", a, min_dims=2)
    checks.one_of("mode", mode, MODES)
    function = _qr if _takes_our_kernels(a) else reference.qr
    # Where there is no gradient, the reference's backward says why.
    has_gradient = mode == "reduced" or (mode == "complete" and a.shape[-2] <= a.shape[-1])
    if function is _qr and has_gradient and a.requires_grad and torch.is_grad_enabled():
        function = _QrFromFactors.apply
    return Factors(*function(a, MODES.index(mode), arch.forced))
