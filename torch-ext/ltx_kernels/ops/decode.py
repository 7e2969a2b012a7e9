"""The fused ops of a decoding step.

A weight with scales is INT8 or e4m3, with a scale for each row. Adapters come as `linear_op` takes them.
`settled` promises that no launch which may still be running writes the weights, so they are read early.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..dispatch.arch import GEMM
from ..dispatch.limits import (
    DECODE_HEAD_DIM_MULTIPLE,
    MAX_DECODE_BATCH,
    MAX_DECODE_K,
    MAX_HEAD_DIM,
    VECTOR_BYTES,
)
from . import weights
from .activations import ACTIVATIONS, activate
from .checks import require
from .gemm import with_lora
from .norms import gate_and_add, normalize
from .registration import inference_op
from .rope import rope_op


def supports_k(k: int, in_8_bits: bool = False) -> bool:
    return k % (VECTOR_BYTES if in_8_bits else VECTOR_BYTES // 2) == 0 and 0 < k <= MAX_DECODE_K


def supports_head_dim(head_dim: int) -> bool:
    return head_dim % DECODE_HEAD_DIM_MULTIPLE == 0 and 0 < head_dim <= MAX_HEAD_DIM


def _like_outputs(x: Tensor, weight: Tensor, *others: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def _like_queries(x: Tensor, weight: Tensor, *others: Any) -> Tensor:
    head_dim = others[-7].shape[3]
    return x.new_empty((x.shape[0], 1, weight.shape[0] // head_dim, head_dim))


def _check(name: str, tensor: Tensor | None, dtype: torch.dtype, *shape: int) -> None:
    if tensor is not None:
        require(tensor.dtype == dtype, name, f"be {dtype}")
        require(tensor.shape == shape, name, f"have shape {shape}, got {tuple(tensor.shape)}")


def _norm(x: Tensor, weight: Tensor | None, eps: float, unit_offset: bool) -> Tensor:
    return x if weight is None else normalize(x, weight.float() + unit_offset, eps).to(x.dtype)


def _check_input(x: Tensor) -> None:
    require(x.dtype in (torch.float16, torch.bfloat16, torch.float32), "x", "be floating point")
    require(x.dim() > 0 and supports_k(x.shape[-1]), "x", f"end in a multiple of 8, up to {MAX_DECODE_K}")
    require(0 < math.prod(x.shape[:-1]) <= MAX_DECODE_BATCH, "x", f"have 1 to {MAX_DECODE_BATCH} rows")


def _project(x: Tensor, lora: tuple[Any, Any], **layers: tuple[Tensor, Any, Any, int]) -> list[Tensor]:
    """Each layer comes under the start of its arguments' names, as a weight, scales, a bias and its N."""
    outputs, (first, first_scales, _, _) = [], next(iter(layers.values()))
    for name, (weight, scales, bias, n) in layers.items():
        require((scales is None) == (first_scales is None), f"{name}weight", "have scales if the others do")
        _check(f"{name}weight", weight, x.dtype if scales is None else first.dtype, n, x.shape[-1])
        _check(f"{name}bias", bias, x.dtype, n)
        require(supports_k(x.shape[-1], scales is not None), "x", "end in a multiple of 16 for 8-bit weights")
        wide = (
            weight.float() if scales is None else weights.dequantize.reference(weight, scales, torch.float32)
        )
        with torch.autocast(x.device.type, enabled=False):
            outputs.append(torch.ops.aten.linear(x.float(), wide, None if bias is None else bias.float()))
    return [each.to(x.dtype).float() for each in with_lora(outputs, x.dtype, *lora)]


@inference_op(_like_outputs, path=GEMM)
def decode_linear(
    x: Tensor, weight: Tensor, scales: Tensor | None, bias: Tensor | None,
    gate: Tensor | None, gate_table: Tensor | None, residual: Tensor | None,
    lora_x: Tensor | None, lora_weight: Tensor | None, settled: bool, arch: int,
) -> Tensor:  # fmt: skip
    _check_input(x)
    (out,) = _project(x, (lora_x, lora_weight), **{"": (weight, scales, bias, len(weight))})
    return gate_and_add(out, gate, gate_table, residual).to(x.dtype)


@inference_op(_like_outputs, path=GEMM)
def decode_glu(
    x: Tensor, gate_weight: Tensor, gate_scales: Tensor | None, gate_bias: Tensor | None,
    up_weight: Tensor, up_scales: Tensor | None, up_bias: Tensor | None,
    activation: int, lora_x: Tensor | None, lora_weight: Tensor | None, settled: bool, arch: int,
) -> Tensor:  # fmt: skip
    require(0 <= activation < len(ACTIVATIONS), "activation", f"be an index into {ACTIVATIONS}")
    _check_input(x)
    gate, up = _project(
        x,
        (lora_x, lora_weight),
        gate_=(gate_weight, gate_scales, gate_bias, len(gate_weight)),
        up_=(up_weight, up_scales, up_bias, len(gate_weight)),
    )
    return (activate(gate, activation) * up).to(x.dtype)


@inference_op(_like_queries, path=GEMM)
def decode_qkv(
    x: Tensor, q_weight: Tensor, q_scales: Tensor | None, q_bias: Tensor | None,
    k_weight: Tensor, k_scales: Tensor | None, k_bias: Tensor | None,
    v_weight: Tensor, v_scales: Tensor | None, v_bias: Tensor | None,
    q_norm_weight: Tensor | None, k_norm_weight: Tensor | None, head_eps: float, head_unit_offset: bool,
    cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor, kv_lengths: Tensor,
    lora_x: Tensor | None, lora_weight: Tensor | None, settled: bool, arch: int,
) -> Tensor:  # fmt: skip
    """Returns q, and writes k and v at `kv_lengths - 1` for the samples where that is inside the cache.

    The fp32 tables turn as many of a head's first columns as they have. A weight of the norm of q that is
    wider than a head makes both norms span the heads. With `head_unit_offset` they scale by `1 + weight`.
    """
    require(x.dim() == 2, "x", "be [B, D]")
    _check_input(x)
    require(keys.dim() == 4, "keys", "be [B, capacity, kv_heads, head_dim]")
    batch, (_, capacity, kv_heads, head_dim), turning = len(x), keys.shape, cos.shape[-1]
    require(
        supports_head_dim(head_dim),
        "keys",
        f"have a head_dim that is a multiple of {DECODE_HEAD_DIM_MULTIPLE}, up to {MAX_HEAD_DIM}",
    )
    _check("keys", keys, x.dtype, batch, capacity, kv_heads, head_dim)
    _check("values", values, x.dtype, *keys.shape)
    require((q_norm_weight is None) == (k_norm_weight is None), "q_norm_weight", "come with k_norm_weight")
    spans = q_norm_weight is not None and q_norm_weight.numel() > head_dim
    _check("q_norm_weight", q_norm_weight, x.dtype, len(q_weight) if spans else head_dim)
    _check("k_norm_weight", k_norm_weight, x.dtype, kv_heads * head_dim if spans else head_dim)
    require(turning % 2 == 0 and turning <= head_dim, "cos", "have an even width, up to head_dim")
    for name, table in (("cos", cos), ("sin", sin)):
        _check(name, table, torch.float32, 1 if table.shape[:1] == (1,) else batch, turning)
    _check("kv_lengths", kv_lengths, torch.int32, batch)

    def turned(rows: Tensor, weight: Tensor | None) -> Tensor:
        rows = _norm(rows if spans else rows.view(batch, -1, head_dim), weight, head_eps, head_unit_offset)
        first, rest = rows.view(batch, 1, -1, head_dim).split([turning, head_dim - turning], dim=-1)
        first = rope_op.reference(first, cos[:, None, None], sin[:, None, None], False)
        return torch.cat([first, rest], dim=-1).to(x.dtype)

    q, k, v = _project(
        x,
        (lora_x, lora_weight),
        q_=(q_weight, q_scales, q_bias, len(q_weight) // head_dim * head_dim),
        k_=(k_weight, k_scales, k_bias, kv_heads * head_dim),
        v_=(v_weight, v_scales, v_bias, kv_heads * head_dim),
    )
    k, v = turned(k, k_norm_weight)[:, 0], v.view(batch, -1, head_dim)
    for sample, length in enumerate(kv_lengths.tolist()):
        if 0 < length <= capacity:
            keys[sample, length - 1], values[sample, length - 1] = k[sample], v[sample]
    return turned(q, q_norm_weight)
