"""The fused ops of a decoding step, with the arguments of their references. Private, and inference only."""

from __future__ import annotations

from torch import Tensor

from ..reference import decode
from .registration import register


def _like_gated(x: Tensor, norm_weight: Tensor, eps: float, gate_weight: Tensor, *_: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], gate_weight.shape[0]))


def _like_queries(x: Tensor, norm_weight: Tensor, eps: float, q_weight: Tensor, *others: Tensor) -> Tensor:
    keys = others[-3]
    return x.new_empty((x.shape[0], 1, q_weight.shape[0] // keys.shape[3], keys.shape[3]))


norm_linear_glu = register(decode.norm_linear_glu, _like_gated, differentiable=False)
norm_qkv_append = register(decode.norm_qkv_append, _like_queries, differentiable=False)
