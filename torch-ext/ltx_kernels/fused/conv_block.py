"""What runs between convolutions. These stay cuDNN's, and in a video they see the channels last."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..dispatch import paths
from ..ops import conv as ops
from ..patching.guards import (
    are_alike,
    bare_mark,
    is_autocast,
    is_plain_tensor,
    needs_gradients,
    parameter,
    plain_parameters,
    runs_stock,
)
from ..patching.patch import RUN_STOCK
from ..patching.pending import Activation, Pending, value
from .children import call
from .norm_modulate import fusable_rms, norm

VIDEO_PATH, IMAGE_PATH = "vae", "group_norm"


def _takes_video(x: Tensor) -> bool:
    return (
        not torch.is_grad_enabled()
        and is_plain_tensor(x)
        and x.dim() == 5
        and x.numel() > 0
        and paths.takes(VIDEO_PATH, x.device)
        and not is_autocast(x)
    )


class Video(Pending):
    """`x + bias + residual` as `[B, T, H, W, C]`, left for the next kernel to add up on its way.

    It is changed in place, so that no caller keeps a large tensor alive once it has been read.
    """

    def __init__(self, x: Tensor) -> None:
        self.set(x)

    def set(self, x: Tensor, bias: Tensor | None = None) -> None:
        self.x = self.like = x
        self.bias = bias
        self.residual: Tensor | None = None

    def add(self, term: Tensor) -> None:
        self.residual = term if self.residual is None else self.residual + term

    def is_added(self) -> bool:
        return self.bias is None and self.residual is None

    def fits_kernels(self) -> bool:
        x, residual = self.x, self.residual
        is_uniform = are_alike(x, residual) and (residual is None or residual.shape == x.shape)
        return _takes_video(x) and ops.supports(x.shape[4]) and is_uniform

    def total(self) -> Tensor:
        if not self.is_added() and self.fits_kernels():
            self.set(ops.pad_frames(self.x, self.bias, self.residual, 0, 0))
        elif not self.is_added():
            x = self.x if self.bias is None else self.x + self.bias
            self.set(x if self.residual is None else x + self.residual)
        return self.x

    def value(self) -> Tensor:
        """With the channels first, and contiguous: a hook may `view` it."""
        result = self.total().movedim(-1, 1).contiguous()
        self.set(result.movedim(1, -1))
        return result

    def through(self, module: nn.Module, *arguments: Any) -> None:
        result = call(module, self, *arguments)
        if result is not self:
            self.set(value(result).movedim(1, -1))


def on_video(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a patch of a function that takes a `Video` first."""

    @functools.wraps(forward)
    def run(module: nn.Module, x: Activation | None = None, /, *args: Any, **kwargs: Any) -> Any:
        if x is None or not _takes_video(x.like if isinstance(x, Pending) else x):
            return RUN_STOCK
        return forward(module, x if isinstance(x, Video) else Video(value(x).movedim(1, -1)), *args, **kwargs)

    return run


def channel_norm(module: nn.Module, x: Any = None, /, **keywords: Any) -> Any:
    """The patch of a norm in an autoencoder."""
    return norm(module, x) if isinstance(x, Tensor) and not keywords and _takes_video(x) else RUN_STOCK


def _pad(video: Video, before: int, after: int) -> Tensor:
    """Returns the video as it was, added up."""
    if before or after or not video.is_added():
        video.set(ops.pad_frames(video.x, video.bias, video.residual, before, after))
    return video.x[:, before : video.x.shape[1] - after]


def _plain_filters(conv: Any, x: Tensor) -> tuple[Tensor, Tensor | None] | None:
    parameters = plain_parameters(conv, nn.Conv3d)
    return (
        parameters
        if parameters is not None and conv.padding_mode == "zeros" and are_alike(x, *parameters)
        else None
    )


def _convolve(conv: Any, video: Video) -> None:
    """PyTorch would add the bias in a pass of its own, so it is left for the next kernel."""
    parameters = _plain_filters(conv, video.x)
    if parameters is None:
        video.set(conv(video.value()).movedim(1, -1))
        return
    weight, bias = parameters
    taps = weight.shape[2:]
    if weight.is_contiguous() and taps.numel() > 1 and ops.supports_filters(weight.shape[1], taps.numel()):
        weight = ops.transpose_filters(weight.flatten(2)).unflatten(1, taps).movedim(-1, 1)
    padded = video.total().movedim(-1, 1)
    result = nn.functional.conv3d(padded, weight, None, conv.stride, conv.padding, conv.dilation, conv.groups)
    video.set(result.movedim(1, -1), bias)


class CausalConvSpec:
    """For a module that repeats the first and last frames, and then calls its `conv`."""

    def __init__(self, padding: Callable[[Any], tuple[int, int]]) -> None:
        self.padding = padding  # from the module to the frames before and after


def _padding_of(module: nn.Module) -> tuple[int, int] | None:
    mark = bare_mark(module)
    return mark.spec.padding(module) if mark is not None and isinstance(mark.spec, CausalConvSpec) else None


def causal_conv(module: Any, video: Video, padding: tuple[int, int]) -> Video | None:
    if not video.fits_kernels():
        return RUN_STOCK
    _pad(video, *padding)
    _convolve(module.conv, video)
    return video


def _is_silu(module: nn.Module) -> bool:
    return type(module) is nn.SiLU and runs_stock(module)


def norm_activate_conv(
    video: Video,
    norm_module: nn.Module,
    modulation: tuple[Tensor, ...],
    activation: nn.Module,
    conv: Any,
    keep_input: bool = False,
) -> Tensor:
    """`modulation` is (shift, scale), or empty. With `keep_input` it returns its input, added up."""
    found = fusable_rms(norm_module, video.x)
    shift, scale = modulation or (None, None)
    batch, channels = video.x.shape[0], video.x.shape[-1]
    if (
        found is None
        or not (video.fits_kernels() and _is_silu(activation) and are_alike(video.x, shift, scale))
        or any(each.shape != (batch, 1, 1, 1, channels) for each in modulation)
    ):
        kept = video.total()
        x = norm_module(kept)
        x = x if scale is None else x * (1 + scale) + shift
        video.set(activation(x.movedim(-1, 1).contiguous()).movedim(1, -1))
        video.through(conv)
        return kept

    padding, return_sum = _padding_of(conv), keep_input and not video.is_added()
    activated, kept = ops.norm_pad_frames(
        video.x,
        video.bias,
        video.residual,
        found.weight,
        scale,
        shift,
        found.eps,
        *(padding or (0, 0)),
        return_sum,
    )
    if keep_input and not return_sum:
        kept = video.x
    video.set(activated)
    del activated
    if padding is None:
        video.through(conv)
    else:
        _convolve(conv.conv, video)
    return kept


def conv_depth_to_space(
    video: Video, conv: Any, has_residual: bool, channels_in_per_out: int
) -> Video | None:
    """Doubles frames, height and width out of a causal convolution's channels, and drops the first frame."""
    padding = _padding_of(conv)
    parameters = None if padding is None or not video.fits_kernels() else _plain_filters(conv.conv, video.x)
    if padding is None or parameters is None:
        return RUN_STOCK
    channels = parameters[0].shape[0]
    if channels != 8 // channels_in_per_out * video.x.shape[4] or not ops.supports_upsampling(channels):
        return RUN_STOCK
    skip = _pad(video, *padding)
    _convolve(conv.conv, video)
    video.set(ops.depth_to_space(video.x, video.bias, skip if has_residual else None))
    return video


def group_norm(module: Any, input: Any, offset: Tensor | None = None, silu: bool = False) -> Tensor | None:
    """The patch of `nn.GroupNorm`."""
    x, weight, bias = value(input), parameter(module, "weight"), parameter(module, "bias")
    if (
        paths.takes(IMAGE_PATH, x.device)
        and are_alike(x, offset, weight, bias)
        and not (is_autocast(x) or needs_gradients(x, offset, weight, bias))
        and x.dim() == 4
        and x.shape[1] == module.num_channels
        and (offset is None or offset.shape == x.shape[:2])
    ):
        return ops.group_norm(x, offset, weight, bias, module.num_groups, module.eps, silu)
    return RUN_STOCK


def group_norm_activate(
    module: nn.Module, activation: nn.Module, x: Tensor, offset: Tensor | None = None
) -> Tensor:
    """`activation(module(x + offset))`, for an offset of `[B, C]`."""
    mark = bare_mark(module)
    is_fused = mark is not None and mark.forward is group_norm and _is_silu(activation)
    result = group_norm(module, x, offset, True) if is_fused else None
    if result is not None:
        return result
    return activation(module(x if offset is None else x + offset[:, :, None, None]))
