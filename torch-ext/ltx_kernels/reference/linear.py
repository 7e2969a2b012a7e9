from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from .norms import gate_and_add

# The ops take an index into this.
ACTIVATIONS = (None, "gelu", "gelu_tanh", "silu")
NO_ACTIVATION, GELU, GELU_TANH, SILU = range(4)


def activate(values: Tensor, activation: int) -> Tensor:
    if activation in (GELU, GELU_TANH):
        return functional.gelu(values, approximate="tanh" if activation == GELU_TANH else "none")
    return functional.silu(values) if activation == SILU else values


def _project(x: Tensor, weight: Tensor, bias: Tensor | None, activation: int = NO_ACTIVATION) -> Tensor:
    """In fp32. The product is rounded to x's dtype before the activation, as in PyTorch."""
    dtype = x.dtype if x.is_cuda else torch.float32  # a GPU only comes here for gradients
    with torch.autocast(x.device.type, enabled=False):
        product = functional.linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
    return activate(product.to(x.dtype).float(), activation)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: int,
    gate: Tensor | None,
    gate_table: Tensor | None,
    residual: Tensor | None,
    arch: int,
) -> Tensor:
    return gate_and_add(_project(x, weight, bias, activation), gate, gate_table, residual).to(x.dtype)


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


def linear_kv(
    x: Tensor, k_weight: Tensor, k_bias: Tensor | None, v_weight: Tensor, v_bias: Tensor | None, arch: int
) -> tuple[Tensor, Tensor]:
    return _project(x, k_weight, k_bias).to(x.dtype), _project(x, v_weight, v_bias).to(x.dtype)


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
