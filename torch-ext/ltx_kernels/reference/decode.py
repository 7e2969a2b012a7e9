"""The fused ops of a decoding step."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .linear import ACTIVATIONS, linear_glu, linear_qkv
from .norms import rmsnorm
from .rotary import norm_rope_qk, rope_qk

MAX_ROWS = 16
MAX_DEPTH = 16384
MAX_HEAD_SIZE = 256


def is_depth(depth: int) -> bool:
    return depth % 8 == 0 and 0 < depth <= MAX_DEPTH


def is_head_size(size: int) -> bool:
    return size % 16 == 0 and 0 < size <= MAX_HEAD_SIZE


def _require(holds: bool, name: str, rule: str) -> None:
    if not holds:
        raise ValueError(f"{name} must {rule}")


def _check(name: str, tensor: Tensor | None, x: Tensor, *shape: int) -> None:
    if tensor is not None:
        _require(tensor.dtype == x.dtype, name, "have the dtype of x")
        _require(tensor.shape == shape, name, f"have shape {shape}, got {tuple(tensor.shape)}")


def _check_input(x: Tensor, norm_weight: Tensor) -> None:
    _require(x.dtype in (torch.float16, torch.bfloat16, torch.float32), "x", "be floating point")
    _require(x.dim() > 0 and is_depth(x.shape[-1]), "x", f"end in a multiple of 8, up to {MAX_DEPTH}")
    _require(0 < math.prod(x.shape[:-1]) <= MAX_ROWS, "x", f"have 1 to {MAX_ROWS} rows")
    _check("norm_weight", norm_weight, x, x.shape[-1])


def _check_layer(name: str, weight: Tensor, bias: Tensor | None, x: Tensor, features: int) -> None:
    _check(f"{name}_weight", weight, x, features, x.shape[-1])
    _check(f"{name}_bias", bias, x, features)


def norm_linear_glu(
    x: Tensor,
    norm_weight: Tensor,
    eps: float,
    gate_weight: Tensor,
    gate_bias: Tensor | None,
    up_weight: Tensor,
    up_bias: Tensor | None,
    activation: int,
) -> Tensor:
    _check_input(x, norm_weight)
    _check_layer("gate", gate_weight, gate_bias, x, len(gate_weight))
    _check_layer("up", up_weight, up_bias, x, len(gate_weight))
    _require(0 <= activation < len(ACTIVATIONS), "activation", f"be an index into {ACTIVATIONS}")
    return linear_glu(rmsnorm(x, norm_weight, eps), gate_weight, gate_bias, up_weight, up_bias, activation, 0)


def norm_qkv_append(
    x: Tensor,
    norm_weight: Tensor,
    eps: float,
    q_weight: Tensor,
    q_bias: Tensor | None,
    k_weight: Tensor,
    k_bias: Tensor | None,
    v_weight: Tensor,
    v_bias: Tensor | None,
    q_norm_weight: Tensor | None,
    k_norm_weight: Tensor | None,
    head_eps: float,
    cos: Tensor,
    sin: Tensor,
    keys: Tensor,
    values: Tensor,
    kv_lengths: Tensor,
) -> Tensor:
    """Returns q, and writes k and v at `kv_lengths - 1` for the samples where that is inside the cache."""
    _require(x.dim() == 2, "x", "be [B, D]")
    _check_input(x, norm_weight)
    _require(keys.dim() == 4, "keys", "be [B, capacity, kv_heads, head_size]")
    batch, (_, capacity, kv_heads, size) = len(x), keys.shape
    _require(is_head_size(size), "keys", f"have a head size that is a multiple of 16, up to {MAX_HEAD_SIZE}")
    _check("keys", keys, x, batch, capacity, kv_heads, size)
    _check("values", values, x, *keys.shape)
    _check_layer("q", q_weight, q_bias, x, len(q_weight) // size * size)
    _check_layer("k", k_weight, k_bias, x, kv_heads * size)
    _check_layer("v", v_weight, v_bias, x, kv_heads * size)
    _require((q_norm_weight is None) == (k_norm_weight is None), "q_norm_weight", "come with k_norm_weight")
    _check("q_norm_weight", q_norm_weight, x, size)
    _check("k_norm_weight", k_norm_weight, x, size)
    for name, table in (("cos", cos), ("sin", sin)):
        _check(name, table, x, 1 if table.shape[:1] == (1,) else batch, size)
    _require(kv_lengths.dtype == torch.int32 and kv_lengths.shape == (batch,), "kv_lengths", "be int32 [B]")

    products = linear_qkv(
        rmsnorm(x, norm_weight, eps), q_weight, q_bias, k_weight, k_bias, v_weight, v_bias, 0
    )
    q, k, v = (each.view(batch, 1, -1, size) for each in products)
    cos, sin = cos[:, None, None], sin[:, None, None]
    if q_norm_weight is None:
        q, k = rope_qk(q, k, cos, sin, False)
    else:
        q, k = norm_rope_qk(q, k, q_norm_weight, k_norm_weight, cos, sin, head_eps, False)
    for sample, length in enumerate(kv_lengths.tolist()):
        if 0 < length <= capacity:
            keys[sample, length - 1], values[sample, length - 1] = k[sample, 0], v[sample, 0]
    return q
