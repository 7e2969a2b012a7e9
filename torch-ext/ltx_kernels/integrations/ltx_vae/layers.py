"""The residual layer and the two samplers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...ops.channels import depth_to_space
from ...reference.channels import CHANNEL_MULTIPLE
from ..plain import bare_patch, is_idle_dropout
from .convolution import CausalConvolution, activate_and_convolve, is_plain_convolution, modulations
from .video import Stage, Video


def _add_noise(video: Video, scale: Tensor | None, generator: torch.Generator | None) -> None:
    if scale is not None:
        x = video.x
        noise = torch.randn(x.shape[2:4], generator=generator, device=x.device, dtype=x.dtype)
        video.add((noise[..., None] * scale.flatten()).expand(x.shape))


class Resnet(Stage):
    summary = "residual, norm, modulation, SiLU and padding in one pass"
    signatures = ("inputs temb generator",)
    reads = (
        "norm1 norm2 norm3 conv1 conv2 conv_shortcut nonlinearity dropout scale_shift_table "
        "per_channel_scale1 per_channel_scale2"
    )

    def __call__(self, inputs: Tensor, temb: Any = None, generator: Any = None) -> Tensor:
        return self.run(inputs, temb, generator)

    def covers(self, video: Video, *_: Any) -> bool:
        return is_idle_dropout(self.module.dropout)

    def advance(self, video: Video, *conditions: Any) -> None:
        block, (temb, generator) = self.module, conditions
        table, activation = block.scale_shift_table, block.nonlinearity
        vectors = () if table is None else modulations(temb, table)
        skip = Video(activate_and_convolve(video, block.norm1, vectors[:2], activation, block.conv1, True))
        _add_noise(video, block.per_channel_scale1, generator)
        activate_and_convolve(video, block.norm2, vectors[2:], activation, block.conv2)
        _add_noise(video, block.per_channel_scale2, generator)
        if block.norm3 is not None:
            skip.set(block.norm3(skip.x))
        if block.conv_shortcut is not None:
            skip.through(block.conv_shortcut)
        video.add(skip.total())


class Upsampler(Stage):
    summary = "bias, residual and shuffle in one pass"
    signatures = ("hidden_states",)
    reads = "conv stride residual upscale_factor"

    def covers(self, video: Video, *_: Any) -> bool:
        block = self.module
        return (
            block.stride == (2, 2, 2)
            and video.fits_kernels()
            and bare_patch(block.conv, CausalConvolution) is not None
            and is_plain_convolution(block.conv.conv, video.x)
            and block.conv.conv.weight.shape[0] == 8 // block.upscale_factor * video.x.shape[4]
            and block.conv.conv.weight.shape[0] % (8 * CHANNEL_MULTIPLE) == 0
        )

    def advance(self, video: Video, *_: Any) -> None:
        convolution: Any = bare_patch(self.module.conv, CausalConvolution)
        skip = convolution.pad(video)
        convolution.convolve(video)
        video.set(depth_to_space(video.x, video.bias, skip if self.module.residual else None))


def _space_to_depth(x: Tensor, stride: tuple[int, int, int]) -> Tensor:
    blocks = x.unflatten(3, (-1, stride[2])).unflatten(2, (-1, stride[1])).unflatten(1, (-1, stride[0]))
    return blocks.permute(0, 1, 3, 5, 7, 2, 4, 6).flatten(4)


class Downsampler(Stage):
    signatures = ("hidden_states",)
    reads = "conv stride group_size"

    def advance(self, video: Video, *_: Any) -> None:
        block = self.module
        if block.stride[0] > 1:
            video.set(torch.cat([video.total()[:, : block.stride[0] - 1], video.total()], dim=1))
        skip = _space_to_depth(video.total(), block.stride).unflatten(4, (-1, block.group_size)).mean(5)
        video.through(block.conv)
        video.set(_space_to_depth(video.total(), block.stride))
        video.add(skip)
