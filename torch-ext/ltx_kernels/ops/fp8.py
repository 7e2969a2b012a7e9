"""Ops that write e4m3 without seeing whole rows. They scale by a bound, for which only a float has range."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from . import checks
from .activations import activate
from .attention import attention_op
from .quantized import E4M3, FP8, per_row, rounded, scale_for
from .registration import inference_op

FRACTION_BITS = 0x7FFFFF  # of fp32
ROUNDING_MARGIN = 1.25  # x and w may each have grown by a sixteenth


def _like_joined_heads(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    values = q.new_empty((*q.shape[:2], q.shape[2] * q.shape[3]), dtype=E4M3)
    return values, per_row(values)


def _like_quantized_output(
    x: Tensor, x_scales: Tensor, x_norms: Tensor, weight: Tensor, *_: object
) -> tuple[Tensor, Tensor]:
    return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=E4M3), per_row(x)


@inference_op(_like_joined_heads)
def attention_fp8(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, causal: bool
) -> tuple[Tensor, Tensor]:
    """The heads side by side. If they average all of v, a sample's scale is the power of two that fits v."""
    if mask is not None or causal:
        return FP8.quantize.reference(
            attention_op.reference(q, k, v, mask, None, scale, causal, 0, False, 0)[0].flatten(2)
        )[:2]
    magnitudes = v.flatten(1).float().abs().nan_to_num(nan=0.0, posinf=math.inf)
    least = scale_for(torch.nn.functional.pad(magnitudes, (0, 1)).amax(1), E4M3)
    scales = ((least.view(torch.int32) + FRACTION_BITS) & ~FRACTION_BITS).view(torch.float32)
    out = attention_op.reference(q.float(), k.float(), v.float(), None, None, scale, False, 0, False, 0)[
        0
    ].flatten(2)
    return rounded(out / scales[:, None, None], E4M3), scales[:, None].expand(out.shape[:2])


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
        x, x_scales, x_norms = FP8.quantize.reference(x)
    if weight.dtype != E4M3:
        weight, weight_scales, weight_norms = FP8.quantize.reference(weight)
    checks.require(len(weight) % 16 == 0, "weight", "have a multiple of 16 rows")
    (out,) = FP8.project(x, x_scales, [(weight, weight_scales, bias)], (lora_x, lora_weight), float16)
    bounds = x_norms * (weight.float().norm(dim=-1) if weight_norms is None else weight_norms).amax()
    if bias is not None:
        bounds = bounds + bias.float().abs().amax()
    if lora_x is not None and lora_weight is not None:
        bounds = bounds + lora_x.float().norm(dim=-1) * lora_weight.float().norm(dim=-1).amax()
    scales = scale_for(ROUNDING_MARGIN * bounds, E4M3)
    return rounded(activate(out, activation) / scales[..., None], E4M3), scales
