"""Rows in e4m3 with a scale each, and products of them. The sums here are exact to fp32; Hopper's are not."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from . import norms
from .attention import attention
from .linear import NO_ACTIVATION, activate

E4M3 = torch.float8_e4m3fn
LARGEST = 448.0
MAX_WIDTH = 32768
MAX_STACKED = 8
FRACTION_BITS = 0x7FFFFF  # of fp32
ROUNDING_MARGIN = 1.25  # x and w may each have grown by a sixteenth

Rows = tuple[Tensor, Tensor, Tensor]  # values, scales and L2 norms


def output_dtype(float16: bool) -> torch.dtype:
    return torch.float16 if float16 else torch.bfloat16


def _scale_for(largest: Tensor) -> Tensor:
    """A normal number, so that its inverse is finite and zeros stay zeros."""
    return (largest * (1 / LARGEST)).clamp(min=torch.finfo(torch.float32).tiny)


def _round(scaled: Tensor) -> Tensor:
    return scaled.clamp(-LARGEST, LARGEST).to(E4M3)


def _quantize(x: Tensor, dtype: torch.dtype) -> Rows:
    if dtype == torch.float32:
        raise ValueError("x must be float16 or bfloat16")
    if x.dim() == 0 or x.shape[-1] % 16 or not 0 < x.shape[-1] <= MAX_WIDTH:
        raise ValueError(f"x must end in a multiple of 16, up to {MAX_WIDTH}")
    scales = _scale_for(x.abs().amax(-1).float())
    scaled = x.float() * scales.reciprocal()[..., None]
    return _round(scaled), scales, scaled.norm(dim=-1) * scales


def quantize(x: Tensor) -> Rows:
    return _quantize(x, x.dtype)


def quantize_stack(matrices: list[Tensor]) -> Rows:
    if not 0 < len(matrices) <= MAX_STACKED:
        raise ValueError(f"matrices must be 1 to {MAX_STACKED}")
    return quantize(torch.cat(matrices))


def rmsnorm_fp8(x: Tensor, weight: Tensor | None, eps: float) -> Rows:
    return _quantize(norms.normalize(x, weight, eps), x.dtype)


def add_rmsnorm_fp8(x: Tensor, residual: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, ...]:
    total = norms.gated_add(x, residual, None, None)
    return (*rmsnorm_fp8(total, weight, eps), total)


def adaln_fp8(
    x: Tensor,
    scale: Tensor,
    scale_table: Tensor,
    shift: Tensor,
    shift_table: Tensor,
    weight: Tensor | None,
    eps: float,
) -> Rows:
    return _quantize(
        norms.adaln(x.float(), scale, scale_table, shift, shift_table, weight, eps, False), x.dtype
    )


def attention_fp8(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, causal: bool
) -> tuple[Tensor, Tensor]:
    """The heads side by side. If they average all of v, a sample's scale is the power of two that fits v."""
    if mask is not None or causal:
        return quantize(attention(q, k, v, mask, None, scale, causal, 0, False, 0)[0].flatten(2))[:2]
    magnitudes = v.flatten(1).float().abs().nan_to_num(nan=0.0, posinf=math.inf)
    least = _scale_for(torch.nn.functional.pad(magnitudes, (0, 1)).amax(1))
    scales = ((least.view(torch.int32) + FRACTION_BITS) & ~FRACTION_BITS).view(torch.float32)
    out = attention(q.float(), k, v, None, None, scale, False, 0, False, 0)[0].flatten(2)
    return _round(out / scales[:, None, None]), scales[:, None].expand(out.shape[:2])


def _project(
    x: Tensor,
    x_scales: Tensor | None,
    weight: Tensor,
    weight_scales: Tensor | None,
    bias: Tensor | None,
    activation: int,
    float16: bool,
) -> Tensor:
    """A factor that comes without scales is a 16-bit one."""
    if x_scales is None:
        x, x_scales, _ = quantize(x)
    if weight_scales is None:
        weight, weight_scales, _ = quantize(weight)
    with torch.autocast(x.device.type, enabled=False):
        product = x.float() @ weight.float().T * x_scales[..., None] * weight_scales
    if bias is not None:
        product = product + bias.float()
    return activate(product.to(output_dtype(float16)).float(), activation)


def linear_fp8(
    x: Tensor,
    x_scales: Tensor | None,
    weight: Tensor,
    weight_scales: Tensor | None,
    bias: Tensor | None,
    activation: int,
    gate: Tensor | None,
    gate_table: Tensor | None,
    residual: Tensor | None,
    float16: bool,
) -> Tensor:
    values = _project(x, x_scales, weight, weight_scales, bias, activation, float16)
    return norms.gate_and_add(values, gate, gate_table, residual).to(output_dtype(float16))


def linear_qkv_fp8(
    x: Tensor,
    x_scales: Tensor | None,
    q_weight: Tensor,
    q_scales: Tensor | None,
    q_bias: Tensor | None,
    k_weight: Tensor,
    k_scales: Tensor | None,
    k_bias: Tensor | None,
    v_weight: Tensor,
    v_scales: Tensor | None,
    v_bias: Tensor | None,
    float16: bool,
) -> tuple[Tensor, ...]:
    return tuple(
        _project(x, x_scales, *each, NO_ACTIVATION, float16).to(output_dtype(float16))
        for each in ((q_weight, q_scales, q_bias), (k_weight, k_scales, k_bias), (v_weight, v_scales, v_bias))
    )


def linear_glu_fp8(
    x: Tensor,
    x_scales: Tensor | None,
    gate_weight: Tensor,
    gate_scales: Tensor | None,
    gate_bias: Tensor | None,
    up_weight: Tensor,
    up_scales: Tensor | None,
    up_bias: Tensor | None,
    activation: int,
    float16: bool,
) -> Tensor:
    gate = _project(x, x_scales, gate_weight, gate_scales, gate_bias, activation, float16)
    up = _project(x, x_scales, up_weight, up_scales, up_bias, NO_ACTIVATION, float16)
    return (gate * up).to(output_dtype(float16))


def linear_to_fp8(
    x: Tensor,
    x_scales: Tensor | None,
    x_norms: Tensor | None,
    weight: Tensor,
    weight_scales: Tensor | None,
    weight_norms: Tensor | None,
    bias: Tensor | None,
    activation: int,
    float16: bool,
) -> tuple[Tensor, Tensor]:
    """A row's scale comes from a bound on its values: |x| |w| + |b|."""
    if x_scales is None or x_norms is None:
        x, x_scales, x_norms = quantize(x)
    if weight_scales is None or weight_norms is None:
        weight, weight_scales, weight_norms = quantize(weight)
    largest_bias = 0.0 if bias is None else bias.abs().amax().float()
    scales = _scale_for(ROUNDING_MARGIN * (x_norms * weight_norms.amax() + largest_bias))
    values = _project(x, x_scales, weight, weight_scales, bias, activation, float16)
    return _round(values / scales[..., None]), scales
