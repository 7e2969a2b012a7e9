"""LTX-Video's autoencoder, whose layers hand one `Video` on. LTX-2's shares them, and adds the `options`."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from ...fused.conv_block import CausalConvSpec, causal_conv, conv_depth_to_space, norm_activate_conv
from ...fused.video import VIDEO_PATH, NormStep, Video, channel_norm, convolve, on_video
from ...patching.guards import is_idle_dropout
from ...patching.marks import mark_of
from ...patching.patch import RUN_STOCK, Family, patch
from .layers import RMS_NORM

SOURCE = "diffusers.models.autoencoders.autoencoder_kl_ltx"
CHECKPOINTING = "gradient_checkpointing _gradient_checkpointing_func"  # idle without gradients
SUMMARY = "channels last"
CHANNELS_FIRST = "channels first"  # the spec of a module that gives its norms the channels that way round
BLOCK = "hidden_states temb generator"


def padding(self: Any, causal: Any = True) -> tuple[int, int]:
    frames = self.kernel_size[0] - 1
    return (frames, 0) if causal else (frames // 2, frames // 2)


def _padding(self: Any) -> tuple[int, int]:
    return padding(self, self.is_causal)


@patch(
    "channels last; padding + bias + residual", "kernel_size is_causal conv", spec=CausalConvSpec(_padding)
)
@on_video
def convolution(self: Any, hidden_states: Video) -> Video | None:
    return causal_conv(self, hidden_states, _padding(self))


def _modulations(embedding: Tensor, table: Tensor) -> tuple[Tensor, ...]:
    """Each row of the table plus its part of the `[B, n * C, ...]` embedding, with channels last."""
    return (embedding.unflatten(1, (len(table), -1)).movedim(2, -1) + table[:, None, None, None]).unbind(1)


def _step(self: Any, norm: Any, activation: Any, modulation: tuple[Tensor, ...] = ()) -> NormStep:
    return NormStep(norm, activation, modulation, channels_first=mark_of(self).spec is CHANNELS_FIRST)


def _add_noise(video: Video, scale: Tensor | None, generator: torch.Generator | None) -> None:
    if scale is not None:
        x = video.x
        noise = torch.randn(x.shape[2:4], generator=generator, device=x.device, dtype=x.dtype)
        video.add((noise[..., None] * scale.flatten()).expand(x.shape))


@patch(
    "residual + norm + modulation + SiLU + padding",
    "norm1 norm2 norm3 conv1 conv2 conv_shortcut nonlinearity dropout scale_shift_table "
    "per_channel_scale1 per_channel_scale2",
    "inputs temb generator",
)
@on_video
def resnet(self: Any, inputs: Video, temb: Any = None, generator: Any = None, **options: Any) -> Video | None:
    if not is_idle_dropout(self.dropout):
        return RUN_STOCK
    video, table, activation = inputs, self.scale_shift_table, self.nonlinearity
    vectors = () if table is None else _modulations(temb, table)
    step = _step(self, self.norm1, activation, vectors[:2])
    skip = Video(norm_activate_conv(video, step, self.conv1, keep_input=True, **options))
    _add_noise(video, self.per_channel_scale1, generator)
    norm_activate_conv(video, _step(self, self.norm2, activation, vectors[2:]), self.conv2, **options)
    _add_noise(video, self.per_channel_scale2, generator)
    if self.norm3 is not None:
        skip.set(self.norm3(skip.x))
    if self.conv_shortcut is not None:
        convolve(skip, self.conv_shortcut)
    video.add(skip.total())
    return video


@patch("bias + residual + shuffle", "conv stride residual upscale_factor", "hidden_states")
@on_video
def upsampler(self: Any, hidden_states: Video, **options: Any) -> Video:
    repeats = (
        self.stride[0] * self.stride[1] * self.stride[2] // self.upscale_factor if self.residual else None
    )
    return conv_depth_to_space(hidden_states, self.conv, self.stride, repeats, **options)


def space_to_depth(x: Tensor, stride: tuple[int, int, int]) -> Tensor:
    blocks = x.unflatten(3, (-1, stride[2])).unflatten(2, (-1, stride[1])).unflatten(1, (-1, stride[0]))
    return blocks.permute(0, 1, 3, 5, 7, 2, 4, 6).flatten(4)


@patch(SUMMARY, "conv stride group_size", "hidden_states")
@on_video
def downsampler(self: Any, hidden_states: Video, **options: Any) -> Video:
    video = hidden_states
    if self.stride[0] > 1:
        video.set(torch.cat([video.total()[:, : self.stride[0] - 1], video.total()], dim=1))
    skip = space_to_depth(video.total(), self.stride).unflatten(4, (-1, self.group_size)).mean(5)
    video.through(self.conv, **options)
    video.set(space_to_depth(video.total(), self.stride))
    video.add(skip)
    return video


def _embed(self: Any, timestep: Any, video: Video) -> Any:
    if self.time_embedder is None:
        return timestep
    batch, sizes = video.x.shape[0], {"resolution": None, "aspect_ratio": None}
    embedding = self.time_embedder(
        timestep=timestep.flatten(), **sizes, batch_size=batch, hidden_dtype=video.x.dtype
    )
    return embedding.view(batch, -1, 1, 1, 1)


def _through(video: Video, layers: Any, *conditions: Any, **options: Any) -> Video:
    for layer in layers or ():
        if layer is not None:
            video.through(layer, *conditions, **options)
    return video


@patch(SUMMARY, f"resnets downsamplers {CHECKPOINTING}", BLOCK)
@on_video
def down_block_095(
    self: Any, hidden_states: Video, temb: Any = None, generator: Any = None, **options: Any
) -> Video:
    _through(hidden_states, self.resnets, temb, generator, **options)
    return _through(hidden_states, self.downsamplers, **options)


@patch(SUMMARY, f"conv_out {down_block_095.reads}")
@on_video
def down_block(self: Any, hidden_states: Video, temb: Any = None, generator: Any = None) -> Video:
    _through(_through(hidden_states, self.resnets, temb, generator), self.downsamplers)
    return _through(hidden_states, [self.conv_out], temb, generator)


@patch(SUMMARY, f"time_embedder resnets {CHECKPOINTING}", BLOCK)
@on_video
def mid_block(
    self: Any, hidden_states: Video, temb: Any = None, generator: Any = None, **options: Any
) -> Video:
    return _through(hidden_states, self.resnets, _embed(self, temb, hidden_states), generator, **options)


@patch(SUMMARY, f"conv_in upsamplers {mid_block.reads}", BLOCK)
@on_video
def up_block(
    self: Any, hidden_states: Video, temb: Any = None, generator: Any = None, **options: Any
) -> Video:
    video = _through(hidden_states, [self.conv_in], temb, generator, **options)
    temb = _embed(self, temb, video)
    return _through(_through(video, self.upsamplers, **options), self.resnets, temb, generator, **options)


@patch(
    SUMMARY,
    f"patch_size patch_size_t conv_in down_blocks mid_block norm_out conv_act conv_out {CHECKPOINTING}",
    "hidden_states",
)
@on_video
def encoder(self: Any, hidden_states: Video, **options: Any) -> Tensor:
    video, side = hidden_states, (-1, self.patch_size)
    patches = video.total().unflatten(3, side).unflatten(2, side).unflatten(1, (-1, self.patch_size_t))
    video.set(patches.permute(0, 1, 3, 5, 7, 2, 6, 4).flatten(4))
    _through(video, [self.conv_in, *self.down_blocks, self.mid_block], **options)
    norm_activate_conv(video, _step(self, self.norm_out, self.conv_act), self.conv_out, **options)
    latents = video.value()  # the means, then one log-variance that stands for all
    return torch.cat([latents, latents[:, -1:].repeat(1, latents.shape[1] - 2, 1, 1, 1)], dim=1)


@patch(
    SUMMARY,
    "patch_size patch_size_t conv_in mid_block up_blocks norm_out conv_act conv_out time_embedder "
    f"timestep_scale_multiplier scale_shift_table {CHECKPOINTING}",
    "hidden_states temb",
)
@on_video
def decoder(self: Any, hidden_states: Video, temb: Any = None, **options: Any) -> Tensor:
    video = _through(hidden_states, [self.conv_in], **options)
    if self.timestep_scale_multiplier is not None:
        temb = temb * self.timestep_scale_multiplier
    _through(video, [self.mid_block, *self.up_blocks], temb, **options)
    vectors = (
        () if self.time_embedder is None else _modulations(_embed(self, temb, video), self.scale_shift_table)
    )
    norm_activate_conv(video, _step(self, self.norm_out, self.conv_act, vectors), self.conv_out, **options)
    patches = video.total().unflatten(4, (-1, self.patch_size_t, self.patch_size, self.patch_size))
    return patches.permute(0, 4, 1, 5, 2, 7, 3, 6).contiguous().flatten(6).flatten(4, 5).flatten(2, 3)


FAMILY = Family(
    "LTX-Video",
    own={
        f"{SOURCE}.LTXVideoEncoder3d": encoder,
        f"{SOURCE}.LTXVideoDecoder3d": decoder,
        f"{SOURCE}.LTXVideoDownBlock3D": down_block,
        f"{SOURCE}.LTXVideo095DownBlock3D": down_block_095,
        f"{SOURCE}.LTXVideoMidBlock3d": mid_block,
        f"{SOURCE}.LTXVideoUpBlock3d": up_block,
        f"{SOURCE}.LTXVideoResnetBlock3d": resnet,
        f"{SOURCE}.LTXVideoDownsampler3d": downsampler,
        f"{SOURCE}.LTXVideoUpsampler3d": upsampler,
        f"{SOURCE}.LTXVideoCausalConv3d": convolution,
    },
    borrowed={"diffusers.models.normalization.RMSNorm": dataclasses.replace(RMS_NORM, forward=channel_norm)},
    path=VIDEO_PATH,
)
