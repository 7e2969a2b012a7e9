"""Rows in e4m3 with a scale each, and their GEMMs. The references accumulate in fp32, Hopper in less."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..dispatch.limits import MAX_QUANTIZED_WIDTH, MAX_STACKED_MATRICES
from . import checks, norms
from .activations import activate
from .attention import attention_op
from .gemm import with_lora
from .registration import inference_op

E4M3 = torch.float8_e4m3fn
LARGEST = 448.0
FRACTION_BITS = 0x7FFFFF  # of fp32
ROUNDING_MARGIN = 1.25  # x and w may each have grown by a sixteenth

Rows = tuple[Tensor, Tensor, Tensor]  # values, scales and L2 norms


def supports(width: int) -> bool:
    return width % 16 == 0 and 0 < width <= MAX_QUANTIZED_WIDTH


def _per_row(x: Tensor) -> Tensor:
    return x.new_empty(x.shape[:-1], dtype=torch.float32)


def _like_rows(x: Tensor, *_: object) -> Rows:
    return x.new_empty(x.shape, dtype=E4M3), _per_row(x), _per_row(x)


def _like_stacked_rows(matrices: list[Tensor]) -> Rows:
    return _like_rows(torch.cat(matrices))


def _like_rows_and_sum(x: Tensor, *_: object) -> tuple[Tensor, ...]:
    return (*_like_rows(x), x.new_empty(x.shape))


def _like_joined_heads(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    values = q.new_empty((*q.shape[:2], q.shape[2] * q.shape[3]), dtype=E4M3)
    return values, _per_row(values)


def _like_output(x: Tensor, x_scales: Tensor, weight: Tensor, *others: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=output_dtype(others[-1]))


def _like_qkv(x: Tensor, x_scales: Tensor, *others: Any) -> tuple[Tensor, ...]:
    return tuple(_like_output(x, x_scales, weight, others[-1]) for weight in others[:9:3])


def _like_quantized_output(
    x: Tensor, x_scales: Tensor, x_norms: Tensor, weight: Tensor, *_: object
) -> tuple[Tensor, Tensor]:
    return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=E4M3), _per_row(x)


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
    if x.dim() == 0 or not supports(x.shape[-1]):
        raise ValueError(f"x must end in a multiple of 16, up to {MAX_QUANTIZED_WIDTH}")
    scales = _scale_for(x.abs().amax(-1).float())
    scaled = x.float() * scales.reciprocal()[..., None]
    return _round(scaled), scales, scaled.norm(dim=-1) * scales


@inference_op(_like_rows)
def quantize(x: Tensor) -> Rows:
    return _quantize(x, x.dtype)


@inference_op(_like_stacked_rows)
def quantize_stack(matrices: list[Tensor]) -> Rows:
    if not 0 < len(matrices) <= MAX_STACKED_MATRICES:
        raise ValueError(f"matrices must be 1 to {MAX_STACKED_MATRICES}")
    return quantize.reference(torch.cat(matrices))


@inference_op(_like_rows)
def rmsnorm_fp8(x: Tensor, weight: Tensor | None, eps: float) -> Rows:
    return _quantize(norms.normalize(x, weight, eps), x.dtype)


@inference_op(_like_rows_and_sum)
def add_rmsnorm_fp8(x: Tensor, residual: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, ...]:
    checks.same_dtype("residual", residual, x)
    total = x + residual
    return (*rmsnorm_fp8.reference(total, weight, eps), total)


@inference_op(_like_rows)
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
        norms.adaln_op.reference(x.float(), scale, scale_table, shift, shift_table, weight, eps, False),
        x.dtype,
    )


@inference_op(_like_joined_heads)
def attention_fp8(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, causal: bool
) -> tuple[Tensor, Tensor]:
    """The heads side by side. If they average all of v, a sample's scale is the power of two that fits v."""
    if mask is not None or causal:
        return quantize.reference(
            attention_op.reference(q, k, v, mask, None, scale, causal, 0, False, 0)[0].flatten(2)
        )[:2]
    magnitudes = v.flatten(1).float().abs().nan_to_num(nan=0.0, posinf=math.inf)
    least = _scale_for(torch.nn.functional.pad(magnitudes, (0, 1)).amax(1))
    scales = ((least.view(torch.int32) + FRACTION_BITS) & ~FRACTION_BITS).view(torch.float32)
    out = attention_op.reference(q.float(), k.float(), v.float(), None, None, scale, False, 0, False, 0)[
        0
    ].flatten(2)
    return _round(out / scales[:, None, None]), scales[:, None].expand(out.shape[:2])


def _project(
    x: Tensor,
    x_scales: Tensor | None,
    layers: list[tuple[Tensor, Tensor | None, Tensor | None]],
    lora: tuple[Tensor | None, Tensor | None],
    float16: bool,
) -> list[Tensor]:
    """An operand that comes without scales is quantised first, unless it is a weight stored in e4m3."""
    if x_scales is None:
        x, x_scales, _ = quantize.reference(x)
    outputs, dtype = [], output_dtype(float16)
    for weight, own_scales, bias in layers:
        checks.require(len(weight) % 8 == 0, "weight", "have a multiple of 8 rows")
        is_ready = own_scales is not None or weight.dtype == E4M3
        values, scales = (weight, own_scales) if is_ready else quantize.reference(weight)[:2]
        with torch.autocast(x.device.type, enabled=False):
            out = x.float() @ values.float().T * x_scales[..., None] * (1.0 if scales is None else scales)
        outputs.append(out if bias is None else out + bias.float())
    return [each.to(dtype).float() for each in with_lora(outputs, dtype, *lora)]


@inference_op(_like_output)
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
    lora_x: Tensor | None,
    lora_weight: Tensor | None,
    float16: bool,
) -> Tensor:
    (out,) = _project(x, x_scales, [(weight, weight_scales, bias)], (lora_x, lora_weight), float16)
    return norms.gate_and_add(activate(out, activation), gate, gate_table, residual).to(output_dtype(float16))


@inference_op(_like_qkv)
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
    lora_x: Tensor | None,
    lora_weight: Tensor | None,
    float16: bool,
) -> tuple[Tensor, ...]:
    layers = [(q_weight, q_scales, q_bias), (k_weight, k_scales, k_bias), (v_weight, v_scales, v_bias)]
    outputs = _project(x, x_scales, layers, (lora_x, lora_weight), float16)
    return tuple(each.to(output_dtype(float16)) for each in outputs)


@inference_op(_like_output)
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
    lora_x: Tensor | None,
    lora_weight: Tensor | None,
    float16: bool,
) -> Tensor:
    layers = [(gate_weight, gate_scales, gate_bias), (up_weight, up_scales, up_bias)]
    gate, up = _project(x, x_scales, layers, (lora_x, lora_weight), float16)
    return (activate(gate, activation) * up).to(output_dtype(float16))


@inference_op(_like_quantized_output)
def linear_to_fp8(
    x: Tensor,
    x_scales: Tensor | None,
    x_norms: Tensor | None,
    weight: Tensor,
    weight_scales: Tensor | None,
    weight_norms: Tensor | None,
    bias: Tensor | None,
    activation: int,
    lora_x: Tensor | None,
    lora_weight: Tensor | None,
    float16: bool,
) -> tuple[Tensor, Tensor]:
    """A row's scale comes from a bound on its values: |x| |w| + |b|, with a like term for an adapter."""
    if x_scales is None or x_norms is None:
        x, x_scales, x_norms = quantize.reference(x)
    if weight.dtype != E4M3:
        weight, weight_scales, weight_norms = quantize.reference(weight)
    checks.require(len(weight) % 16 == 0, "weight", "have a multiple of 16 rows")
    (out,) = _project(x, x_scales, [(weight, weight_scales, bias)], (lora_x, lora_weight), float16)
    bounds = x_norms * (weight.float().norm(dim=-1) if weight_norms is None else weight_norms).amax()
    if bias is not None:
        bounds = bounds + bias.float().abs().amax()
    if lora_x is not None and lora_weight is not None:
        bounds = bounds + lora_x.float().norm(dim=-1) * lora_weight.float().norm(dim=-1).amax()
    scales = _scale_for(ROUNDING_MARGIN * bounds)
    return _round(activate(out, activation) / scales[..., None]), scales
