"""The GEMM with its epilogues."""

from __future__ import annotations

import torch
from torch import Tensor

from ..dispatch.arch import GEMM
from . import checks
from .activations import ACTIVATIONS, NO_ACTIVATION, activate
from .norms import gate_and_add
from .registration import op


def supports(weight: Tensor) -> bool:
    """Whether the tuned kernels take it; the SIMT one takes any."""
    n, k = weight.shape
    return n > 0 and n % 8 == 0 and k % 8 == 0


def _check_layer(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    checks.same_dtype("weight", weight, x)
    if weight.dim() != 2 or weight.shape[1] != x.shape[-1]:
        raise ValueError(f"weight must have shape (N, {x.shape[-1]}), got {tuple(weight.shape)}")
    if bias is not None:
        checks.same_dtype("bias", bias, x)
        checks.has_shape("bias", bias, weight.shape[:1])


def _check_epilogue(x: Tensor, weight: Tensor, **extras: Tensor | None) -> None:
    for name, extra in extras.items():
        if extra is not None:
            checks.same_dtype(name, extra, x)
            checks.broadcasts(name, extra, (*x.shape[:-1], weight.shape[0]))


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    gate: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`residual + gate * activation(x @ weight.T + bias)`, all of one dtype.

    `activation` is "gelu", "gelu_tanh" or "silu". `gate` and `residual` broadcast to the result: a
    gate is `[B, 1, N]` per sample and `[B, S, N]` per token.
    """
    checks.floating("x", x, min_dims=1)
    _check_layer(x, weight, bias)
    checks.one_of("activation", activation, ACTIVATIONS)
    _check_epilogue(x, weight, gate=gate, residual=residual)
    return linear_op(x, weight, bias, ACTIVATIONS.index(activation), gate, None, residual)


def _like_output(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def _like_outputs(x: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
    return tuple(_like_output(x, weight) for weight in others[:-1:2])


def _project(x: Tensor, weight: Tensor, bias: Tensor | None, activation: int = NO_ACTIVATION) -> Tensor:
    """In fp32. The GEMM is rounded to x's dtype before the activation, as in PyTorch."""
    _check_layer(x, weight, bias)
    dtype = x.dtype if x.is_cuda else torch.float32  # a GPU only comes here for gradients
    with torch.autocast(x.device.type, enabled=False):
        out = torch.ops.aten.linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
    return activate(out.to(x.dtype).float(), activation)


@op(_like_output, path=GEMM)
def linear_op(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: int,
    gate: Tensor | None,
    gate_table: Tensor | None,
    residual: Tensor | None,
    arch: int,
) -> Tensor:
    _check_epilogue(x, weight, gate=gate, gate_table=gate_table, residual=residual)
    return gate_and_add(_project(x, weight, bias, activation), gate, gate_table, residual).to(x.dtype)


@op(_like_outputs, path=GEMM)
def linear_qkv(
    x: Tensor,
    q_weight: Tensor,
    q_bias: Tensor | None,
    k_weight: Tensor,
    k_bias: Tensor | None,
    v_weight: Tensor,
    v_bias: Tensor | None,
    arch: int,
) -> tuple[Tensor, ...]:
    return tuple(
        _project(x, *each).to(x.dtype)
        for each in ((q_weight, q_bias), (k_weight, k_bias), (v_weight, v_bias))
    )


@op(_like_outputs, path=GEMM)
def linear_kv(
    x: Tensor, k_weight: Tensor, k_bias: Tensor | None, v_weight: Tensor, v_bias: Tensor | None, arch: int
) -> tuple[Tensor, Tensor]:
    return _project(x, k_weight, k_bias).to(x.dtype), _project(x, v_weight, v_bias).to(x.dtype)


@op(_like_output, path=GEMM)
def linear_glu(
    x: Tensor,
    gate_weight: Tensor,
    gate_bias: Tensor | None,
    up_weight: Tensor,
    up_bias: Tensor | None,
    activation: int,
    arch: int,
) -> Tensor:
    return (_project(x, gate_weight, gate_bias, activation) * _project(x, up_weight, up_bias)).to(x.dtype)
