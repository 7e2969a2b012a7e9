"""The private ops between convolutions, with the arguments of their references. They have no gradients."""

from __future__ import annotations

from torch import Tensor

from ..reference import channels
from .registration import register


def _like_padded(x: Tensor, bias: object, residual: object, before: int, after: int) -> Tensor:
    return x.new_empty((x.shape[0], before + x.shape[1] + after, *x.shape[2:]))


def _like_padded_and_sum(x: Tensor, *others: int) -> tuple[Tensor, Tensor]:
    before, after, return_sum = others[-3:]
    return _like_padded(x, None, None, before, after), x.new_empty(x.shape if return_sum else 0)


def _like_upsampled(x: Tensor, *_: object) -> Tensor:
    batch, frames, height, width, depth = x.shape
    return x.new_empty((batch, 2 * frames - 1, 2 * height, 2 * width, depth // 8))


def _like_transposed(weight: Tensor) -> Tensor:
    return weight.new_empty(weight.transpose(1, 2).shape)


pad_frames = register(channels.pad_frames, _like_padded, differentiable=False)
norm_pad_frames = register(channels.norm_pad_frames, _like_padded_and_sum, differentiable=False)
depth_to_space = register(channels.depth_to_space, _like_upsampled, differentiable=False)
transpose_filters = register(channels.transpose_filters, _like_transposed, differentiable=False)
group_norm = register(channels.group_norm, differentiable=False)
