"""Householder QR of batches of matrices."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dispatch import arch, rules
from . import checks
from .registration import inference_op, is_transformed, op

MODES = ("reduced", "complete", "r")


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


@inference_op(_like_reflectors)
def geqrf_op(a: Tensor, arch: int) -> tuple[Tensor, Tensor]:
    packed, tau = torch.geqrf(a.float())
    return packed.contiguous(), tau.contiguous()


@op(_like_factors)
def qr_op(a: Tensor, mode: int, arch: int) -> tuple[Tensor, Tensor]:
    q, r = torch.linalg.qr(a.float(), MODES[mode])
    return q.contiguous(), r.contiguous()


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
        q, r = qr_op(a, mode, forced_arch)
        ctx.save_for_backward(q, r)
        ctx.mode, ctx.dtype = MODES[mode], a.dtype
        return q, r

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        q, r = ctx.saved_tensors
        with torch.autocast(q.device.type, enabled=False):
            return _gradient(q, r, *grads).to(ctx.dtype), None, None


def _takes_our_kernels(a: Tensor) -> bool:
    return not is_transformed() and rules.takes_our_qr(a)


def geqrf(a: Tensor) -> Reflectors:
    """As `torch.geqrf`, in fp32: R with the reflectors packed below it, and `tau`. It has no gradient."""
    checks.floating("a", a, min_dims=2)
    return Reflectors(*(geqrf_op if _takes_our_kernels(a) else geqrf_op.reference)(a, arch.forced))


def qr(a: Tensor, mode: str = "reduced") -> Factors:
    """As `torch.linalg.qr`, in fp32; `mode` is "reduced", "complete" or "r"."""
    checks.floating("a", a, min_dims=2)
    checks.one_of("mode", mode, MODES)
    function = qr_op if _takes_our_kernels(a) else qr_op.reference
    # Where there is no gradient, the reference's backward says why.
    has_gradient = mode == "reduced" or (mode == "complete" and a.shape[-2] <= a.shape[-1])
    if function is qr_op and has_gradient and a.requires_grad and torch.is_grad_enabled():
        function = _QrFromFactors.apply
    return Factors(*function(a, MODES.index(mode), arch.forced))
