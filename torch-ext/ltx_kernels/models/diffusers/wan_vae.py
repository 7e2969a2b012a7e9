"""The autoencoders of Wan and Qwen-Image, which take a video in chunks and cache the last frames of each."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ...fused.frame_cache import (
    CACHED_FRAMES,
    DOUBLES_PIXELS,
    ChunkConvSpec,
    FrameCache,
    cached_conv,
    chunk_conv,
    resample_frames,
)
from ...fused.video import VIDEO_PATH, ChannelNormSpec, NormStep, Video, folded, on_video
from ...patching.guards import is_idle_dropout, is_stock, parameter
from ...patching.marks import mark_of
from ...patching.patch import RUN_STOCK, Family, Patch, patch
from .ltx_vae import SUMMARY, space_to_depth

WAN = "diffusers.models.autoencoders.autoencoder_kl_wan"
QWEN_IMAGE = "diffusers.models.autoencoders.autoencoder_kl_qwenimage"
CHUNK, FIRST_CHUNK = "x feat_cache feat_idx", "x feat_cache feat_idx first_chunk"
BY_POSITION = "by position"  # the spec of a module that hands the cache on that way, which hooks can tell
STARTED = "Rep"  # the stock code's entry for an upsampler that has let the first frame pass
CONVOLUTION = ChunkConvSpec(lambda self: self._padding)
MIN_NORM = 1e-12  # of `functional.normalize`


def _on_chunk(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a patch of a function that takes a `Video` and a `FrameCache`."""

    @on_video
    @functools.wraps(forward)
    def run(
        self: Any, x: Video, feat_cache: Any = None, feat_idx: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if feat_idx is None and feat_cache is not None:  # the position is then in the stock code's default
            return RUN_STOCK
        if mark_of(self).stock.__globals__.get("CACHE_T") != CACHED_FRAMES:
            return RUN_STOCK
        return forward(
            self, x, FrameCache(feat_cache, [0] if feat_idx is None else feat_idx), *args, **kwargs
        )

    return run


def _through(self: Any, video: Video, layers: Any, cache: FrameCache, **options: Any) -> Video:
    for layer in layers:
        if mark_of(self).spec is BY_POSITION:
            video.through(layer, *cache)
        else:
            video.through(layer, feat_cache=cache.slots, feat_idx=cache.position, **options)
    return video


def _through_with_any_cache(self: Any, video: Video, layers: Any, cache: FrameCache) -> Video:
    """Without a cache, these layers get x alone."""
    if cache.slots is not None:
        return _through(self, video, layers, cache)
    for layer in layers:
        video.through(layer)
    return video


def _step(self: Any, norm: Any) -> NormStep:
    return NormStep(norm, self.nonlinearity, channels_first=True)


def _read_norm(self: Any, channels: int) -> tuple[Tensor, float] | None:
    """A unit vector times the root of its length is an RMS norm."""
    gamma, has_bias = parameter(self, "gamma"), isinstance(self.bias, Tensor) or self.bias != 0
    is_rms = self.channel_first and self.scale == channels**0.5 and gamma.shape == (channels, 1, 1, 1)
    return (gamma, MIN_NORM**2 / channels) if is_rms and not has_bias else None


@patch("channels last; cached frames + bias + residual", "_padding", spec=CONVOLUTION)
@on_video
def convolution(self: Any, x: Video, cache_x: Any = None) -> Video | None:
    return chunk_conv(self, CONVOLUTION, x, cache_x)


@patch(
    "residual + norm + SiLU + cached frames",
    "norm1 norm2 conv1 conv2 conv_shortcut nonlinearity dropout",
    CHUNK,
)
@_on_chunk
def resnet(self: Any, video: Video, cache: FrameCache) -> Video | None:
    if not is_idle_dropout(self.dropout):
        return RUN_STOCK
    if is_stock(self.conv_shortcut, nn.Identity):
        skip = Video(cached_conv(video, self.conv1, cache, _step(self, self.norm1), keep_input=True))
    else:
        skip = Video(video.total())
        skip.through(self.conv_shortcut)
        cached_conv(video, self.conv1, cache, _step(self, self.norm1))
    cached_conv(video, self.conv2, cache, _step(self, self.norm2))
    video.add(skip.total())
    return video


def _double_frames(self: Any, video: Video, cache: FrameCache) -> None:
    if cache.peek() is None:
        cache.replace(STARTED)
        return
    cached_conv(video, self.time_conv, cache)
    video.set(video.total().unflatten(4, (2, -1)).movedim(4, 2).flatten(1, 2))


def _halve_frames(self: Any, video: Video, cache: FrameCache) -> None:
    history = cache.peek()
    last = (video.total() if history is None else video.total()[:, -1:]).clone()
    if history is not None:
        video.set(torch.cat([history[:, :, -1:].movedim(1, -1), video.total()], dim=1))
        video.through(self.time_conv)
    cache.replace(last.movedim(-1, 1))


@patch("channels last; bias + residual + upsampling", "mode resample time_conv", CHUNK)
@_on_chunk
def resample(self: Any, video: Video, cache: FrameCache) -> Video:
    if self.mode == "upsample3d" and cache.slots is not None:
        _double_frames(self, video, cache)
    resample_frames(video, self.resample)
    if self.mode == "downsample3d" and cache.slots is not None:
        _halve_frames(self, video, cache)
    return video


@patch(SUMMARY, "factor_t factor_s factor out_channels group_size")
@on_video
def average_down(self: Any, x: Video) -> Video:
    if missing := -x.x.shape[1] % self.factor_t:
        x.set(nn.functional.pad(x.total(), (0, 0, 0, 0, 0, 0, missing, 0)))
    blocks = space_to_depth(x.total(), (self.factor_t, self.factor_s, self.factor_s))
    x.set(blocks.unflatten(4, (self.out_channels, self.group_size)).mean(5))
    return x


@patch(SUMMARY, "factor_t factor_s out_channels repeats")
@on_video
def duplicate_up(self: Any, x: Video, first_chunk: Any = False) -> Video:
    repeated = x.total()[..., None].expand(*x.x.shape, self.repeats)
    blocks = repeated.reshape(*x.x.shape[:4], self.out_channels, self.factor_t, self.factor_s, self.factor_s)
    larger = blocks.permute(0, 1, 5, 2, 6, 3, 7, 4).contiguous().flatten(5, 6).flatten(3, 4).flatten(1, 2)
    x.set(larger[:, self.factor_t - 1 :] if first_chunk else larger)
    return x


def _present(*layers: Any) -> list[Any]:
    return [each for each in layers if each is not None]


@patch(SUMMARY, "resnets attentions", CHUNK)
@_on_chunk
def mid_block(self: Any, video: Video, cache: FrameCache) -> Video:
    first, *others = self.resnets
    _through(self, video, [first], cache)
    for attention, block in zip(self.attentions, others):
        if attention is not None:
            video.through(attention)
        _through(self, video, [block], cache)
    return video


@patch(SUMMARY, "resnets downsampler avg_shortcut", CHUNK)
@_on_chunk
def residual_down_block(self: Any, video: Video, cache: FrameCache) -> Video:
    skip = Video(video.total().contiguous())
    _through(self, video, _present(*self.resnets, self.downsampler), cache)
    skip.through(self.avg_shortcut)
    video.add(skip.total())
    return video


@patch(SUMMARY, "resnets upsampler avg_shortcut", FIRST_CHUNK)
@_on_chunk
def residual_up_block(self: Any, video: Video, cache: FrameCache, first_chunk: Any = False) -> Video:
    skip = None if self.avg_shortcut is None else Video(video.total().contiguous())
    _through_with_any_cache(self, video, _present(*self.resnets, self.upsampler), cache)
    if skip is not None:
        skip.through(self.avg_shortcut, first_chunk=first_chunk)
        video.add(skip.total())
    return video


@patch(SUMMARY, "resnets upsamplers", FIRST_CHUNK, CHUNK)
@_on_chunk
def up_block(self: Any, video: Video, cache: FrameCache, first_chunk: Any = None) -> Video:
    upsampler = None if self.upsamplers is None else self.upsamplers[0]
    return _through_with_any_cache(self, video, _present(*self.resnets, upsampler), cache)


@patch(SUMMARY, "conv_in down_blocks mid_block norm_out nonlinearity conv_out", CHUNK)
@_on_chunk
def encoder(self: Any, video: Video, cache: FrameCache) -> Video:
    cached_conv(video, self.conv_in, cache)
    _through_with_any_cache(self, video, self.down_blocks, cache)
    _through(self, video, [self.mid_block], cache)
    cached_conv(video, self.conv_out, cache, _step(self, self.norm_out))
    return video


@patch(SUMMARY, "conv_in mid_block up_blocks norm_out nonlinearity conv_out", FIRST_CHUNK, CHUNK)
@_on_chunk
def decoder(self: Any, video: Video, cache: FrameCache, first_chunk: Any = False) -> Video:
    cached_conv(video, self.conv_in, cache)
    _through(self, video, [self.mid_block], cache)
    _through(self, video, self.up_blocks, cache, first_chunk=first_chunk)
    cached_conv(video, self.conv_out, cache, _step(self, self.norm_out))
    return video


_FOLDED = "in its block's pass"
_LAYERS = {
    "CausalConv3d": convolution,
    "ResidualBlock": resnet,
    "Resample": resample,
    "RMS_norm": Patch(
        folded, _FOLDED, "channel_first scale gamma bias", ("x",), spec=ChannelNormSpec(_read_norm)
    ),
    "Upsample": Patch(folded, _FOLDED, "", ("x",), spec=DOUBLES_PIXELS),
}
_BLOCKS = {"Encoder3d": encoder, "Decoder3d": decoder, "MidBlock": mid_block, "UpBlock": up_block}
_WAN_22 = {
    "WanResidualDownBlock": residual_down_block,
    "WanResidualUpBlock": residual_up_block,
    "AvgDown3D": average_down,
    "DupUp3D": duplicate_up,
}


def _named(prefix: str, patches: dict[str, Patch]) -> dict[str, Patch]:
    return {f"{prefix}{name}": each for name, each in patches.items()}


_QWEN_BLOCKS = {name: replace(each, spec=BY_POSITION) for name, each in _BLOCKS.items()}
FAMILIES = (
    Family("Wan", _named(f"{WAN}.Wan", _LAYERS | _BLOCKS) | _named(f"{WAN}.", _WAN_22), path=VIDEO_PATH),
    Family("Qwen-Image", _named(f"{QWEN_IMAGE}.QwenImage", _LAYERS | _QWEN_BLOCKS), path=VIDEO_PATH),
)
