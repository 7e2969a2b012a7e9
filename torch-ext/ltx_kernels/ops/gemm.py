"""The GEMM with its epilogues, and with adapters as further steps along K."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..dispatch.arch import GEMM
from . import checks
from .activations import ACTIVATIONS, activate
from .norms import gate_and_add
from .registration import op
from .weights import RANK_MULTIPLE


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
    return linear_op(x, weight, bias, ACTIVATIONS.index(activation), gate, None, residual, None, None)


def like_output(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def _like_outputs(x: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
    return tuple(like_output(x, weight) for weight in others[:-3:2])


def with_lora(
    outputs: list[Tensor], dtype: torch.dtype, x: Tensor | None, weight: Tensor | None
) -> list[Tensor]:
    """Adds to each layer's output its columns of x times its rows of the weight: see `pack_lora`."""
    checks.require((x is None) == (weight is None), "lora_x", "come together with lora_weight")
    if x is None or weight is None:
        return outputs
    widths, rank = [each.shape[-1] for each in outputs], weight.shape[-1]
    for name, each in (("lora_x", x), ("lora_weight", weight)):
        checks.require(each.dtype == dtype, name, "have the dtype of the output")
    checks.require(
        rank % RANK_MULTIPLE == 0, "lora_weight", f"have a multiple of {RANK_MULTIPLE} for the rank"
    )
    checks.has_shape("lora_weight", weight, (sum(widths), rank))
    checks.has_shape("lora_x", x, (*outputs[0].shape[:-1], len(outputs) * rank))
    parts = zip(outputs, x.float().split([rank] * len(outputs), dim=-1), weight.float().split(widths))
    with torch.autocast(x.device.type, enabled=False):
        return [out + own_x @ own_weight.T for out, own_x, own_weight in parts]


def project(
    x: Tensor,
    layers: Sequence[tuple[Tensor, Tensor | None]],
    lora_x: Tensor | None,
    lora_weight: Tensor | None,
) -> list[Tensor]:
    """In fp32, but rounded to x's dtype as PyTorch's GEMM is before an activation."""
    dtype = x.dtype if x.is_cuda else torch.float32  # a GPU only comes here for gradients
    outputs = []
    for weight, bias in layers:
        _check_layer(x, weight, bias)
        with torch.autocast(x.device.type, enabled=False):
            wide_bias = None if bias is None else bias.to(dtype)
            outputs.append(torch.ops.aten.linear(x.to(dtype), weight.to(dtype), wide_bias))
    return [each.to(x.dtype).float() for each in with_lora(outputs, x.dtype, lora_x, lora_weight)]


@op(like_output, path=GEMM)
def linear_op(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: int,
    gate: Tensor | None,
    gate_table: Tensor | None,
    residual: Tensor | None,
    lora_x: Tensor | None,
    lora_weight: Tensor | None,
    arch: int,
) -> Tensor:
    _check_epilogue(x, weight, gate=gate, gate_table=gate_table, residual=residual)
    (out,) = project(x, [(weight, bias)], lora_x, lora_weight)
    return gate_and_add(activate(out, activation), gate, gate_table, residual).to(x.dtype)


@op(_like_outputs, path=GEMM)
def linear_qkv(
    x: Tensor,
    q_weight: Tensor,
    q_bias: Tensor | None,
    k_weight: Tensor,
    k_bias: Tensor | None,
    v_weight: Tensor,
    v_bias: Tensor | None,
    lora_x: Tensor | None,
    lora_weight: Tensor | None,
    arch: int,
) -> tuple[Tensor, ...]:
    layers = [(q_weight, q_bias), (k_weight, k_bias), (v_weight, v_bias)]
    return tuple(each.to(x.dtype) for each in project(x, layers, lora_x, lora_weight))


@op(_like_outputs, path=GEMM)
def linear_kv(
    x: Tensor,
    k_weight: Tensor,
    k_bias: Tensor | None,
    v_weight: Tensor,
    v_bias: Tensor | None,
    lora_x: Tensor | None,
    lora_weight: Tensor | None,
    arch: int,
) -> tuple[Tensor, Tensor]:
    k, v = project(x, [(k_weight, k_bias), (v_weight, v_bias)], lora_x, lora_weight)
    return k.to(x.dtype), v.to(x.dtype)


@op(like_output, path=GEMM)
def linear_glu(
    x: Tensor,
    gate_weight: Tensor,
    gate_bias: Tensor | None,
    up_weight: Tensor,
    up_bias: Tensor | None,
    activation: int,
    lora_x: Tensor | None,
    lora_weight: Tensor | None,
    arch: int,
) -> Tensor:
    gate, up = project(x, [(gate_weight, gate_bias), (up_weight, up_bias)], lora_x, lora_weight)
    return (activate(gate, activation) * up).to(x.dtype)
