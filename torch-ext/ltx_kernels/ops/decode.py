"""The fused ops of a decoding step."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..dispatch.limits import DECODE_HEAD_DIM_MULTIPLE, MAX_DECODE_K, MAX_GEMV_M, MAX_HEAD_DIM
from .activations import ACTIVATIONS
from .checks import require
from .gemm import linear_glu, linear_qkv
from .norms import rmsnorm_op
from .registration import inference_op
from .rope import norm_rope_qk, rope_qk


def supports_k(k: int) -> bool:
    return k % 8 == 0 and 0 < k <= MAX_DECODE_K


def supports_head_dim(head_dim: int) -> bool:
    return head_dim % DECODE_HEAD_DIM_MULTIPLE == 0 and 0 < head_dim <= MAX_HEAD_DIM


def _like_gated(x: Tensor, norm_weight: Tensor, eps: float, gate_weight: Tensor, *_: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], gate_weight.shape[0]))


def _like_queries(x: Tensor, norm_weight: Tensor, eps: float, q_weight: Tensor, *others: Tensor) -> Tensor:
    keys = others[-3]
    return x.new_empty((x.shape[0], 1, q_weight.shape[0] // keys.shape[3], keys.shape[3]))


def _check(name: str, tensor: Tensor | None, x: Tensor, *shape: int) -> None:
    if tensor is not None:
        require(tensor.dtype == x.dtype, name, "have the dtype of x")
        require(tensor.shape == shape, name, f"have shape {shape}, got {tuple(tensor.shape)}")


def _check_input(x: Tensor, norm_weight: Tensor) -> None:
    require(x.dtype in (torch.float16, torch.bfloat16, torch.float32), "x", "be floating point")
    require(x.dim() > 0 and supports_k(x.shape[-1]), "x", f"end in a multiple of 8, up to {MAX_DECODE_K}")
    require(0 < math.prod(x.shape[:-1]) <= MAX_GEMV_M, "x", f"have 1 to {MAX_GEMV_M} rows")
    _check("norm_weight", norm_weight, x, x.shape[-1])


def _check_layer(name: str, weight: Tensor, bias: Tensor | None, x: Tensor, n: int) -> None:
    _check(f"{name}_weight", weight, x, n, x.shape[-1])
    _check(f"{name}_bias", bias, x, n)


@inference_op(_like_gated)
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
    require(0 <= activation < len(ACTIVATIONS), "activation", f"be an index into {ACTIVATIONS}")
    return linear_glu.reference(
        rmsnorm_op.reference(x, norm_weight, eps),
        gate_weight,
        gate_bias,
        up_weight,
        up_bias,
        activation,
        None,
        None,
        0,
    )


@inference_op(_like_queries)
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
    require(x.dim() == 2, "x", "be [B, D]")
    _check_input(x, norm_weight)
    require(keys.dim() == 4, "keys", "be [B, capacity, kv_heads, head_dim]")
    batch, (_, capacity, kv_heads, head_dim) = len(x), keys.shape
    require(
        supports_head_dim(head_dim),
        "keys",
        f"have a head_dim that is a multiple of {DECODE_HEAD_DIM_MULTIPLE}, up to {MAX_HEAD_DIM}",
    )
    _check("keys", keys, x, batch, capacity, kv_heads, head_dim)
    _check("values", values, x, *keys.shape)
    _check_layer("q", q_weight, q_bias, x, len(q_weight) // head_dim * head_dim)
    _check_layer("k", k_weight, k_bias, x, kv_heads * head_dim)
    _check_layer("v", v_weight, v_bias, x, kv_heads * head_dim)
    require((q_norm_weight is None) == (k_norm_weight is None), "q_norm_weight", "come with k_norm_weight")
    _check("q_norm_weight", q_norm_weight, x, head_dim)
    _check("k_norm_weight", k_norm_weight, x, head_dim)
    for name, table in (("cos", cos), ("sin", sin)):
        _check(name, table, x, 1 if table.shape[:1] == (1,) else batch, head_dim)
    require(kv_lengths.dtype == torch.int32 and kv_lengths.shape == (batch,), "kv_lengths", "be int32 [B]")

    projected = linear_qkv.reference(
        rmsnorm_op.reference(x, norm_weight, eps),
        q_weight,
        q_bias,
        k_weight,
        k_bias,
        v_weight,
        v_bias,
        None,
        None,
        0,
    )
    q, k, v = (each.view(batch, 1, -1, head_dim) for each in projected)
    cos, sin = cos[:, None, None], sin[:, None, None]
    if q_norm_weight is None:
        q, k = rope_qk.reference(q, k, cos, sin, False)
    else:
        q, k = norm_rope_qk.reference(q, k, q_norm_weight, k_norm_weight, cos, sin, head_eps, False)
    for sample, length in enumerate(kv_lengths.tolist()):
        if 0 < length <= capacity:
            keys[sample, length - 1], values[sample, length - 1] = k[sample, 0], v[sample, 0]
    return q
