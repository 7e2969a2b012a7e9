"""The FP8 ops, with the arguments of their references. They are private, and for inference only."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ..reference import fp8
from .registration import register

_register = functools.partial(register, differentiable=False)


def _per_row(x: Tensor) -> Tensor:
    return x.new_empty(x.shape[:-1], dtype=torch.float32)


def _like_rows(x: Tensor, *_: object) -> fp8.Rows:
    return x.new_empty(x.shape, dtype=fp8.E4M3), _per_row(x), _per_row(x)


def _like_stacked_rows(matrices: list[Tensor]) -> fp8.Rows:
    return _like_rows(torch.cat(matrices))


def _like_rows_and_sum(x: Tensor, *_: object) -> tuple[Tensor, ...]:
    return (*_like_rows(x), x.new_empty(x.shape))


def _like_joined_heads(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    values = q.new_empty((*q.shape[:2], q.shape[2] * q.shape[3]), dtype=fp8.E4M3)
    return values, _per_row(values)


def _like_product(x: Tensor, x_scales: Tensor, weight: Tensor, *others: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=fp8.output_dtype(others[-1]))


def _like_qkv(x: Tensor, x_scales: Tensor, *others: Any) -> tuple[Tensor, ...]:
    return tuple(_like_product(x, x_scales, weight, others[-1]) for weight in others[:9:3])


def _like_quantized_product(
    x: Tensor, x_scales: Tensor, x_norms: Tensor, weight: Tensor, *_: object
) -> tuple[Tensor, Tensor]:
    return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=fp8.E4M3), _per_row(x)


quantize = _register(fp8.quantize, _like_rows)
quantize_stack = _register(fp8.quantize_stack, _like_stacked_rows)
rmsnorm_fp8 = _register(fp8.rmsnorm_fp8, _like_rows)
add_rmsnorm_fp8 = _register(fp8.add_rmsnorm_fp8, _like_rows_and_sum)
adaln_fp8 = _register(fp8.adaln_fp8, _like_rows)
attention_fp8 = _register(fp8.attention_fp8, _like_joined_heads)

linear_fp8 = _register(fp8.linear_fp8, _like_product)
linear_qkv_fp8 = _register(fp8.linear_qkv_fp8, _like_qkv)
linear_glu_fp8 = _register(fp8.linear_glu_fp8, _like_product)
linear_to_fp8 = _register(fp8.linear_to_fp8, _like_quantized_product)
