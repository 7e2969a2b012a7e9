"""The activations of a video autoencoder, with their channels last, and cuDNN's convolutions of them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..dispatch import paths
from ..ops import conv as ops
from ..patching.guards import are_alike, bare_mark, is_autocast, is_plain_tensor, is_stock, plain_parameters
from ..patching.patch import RUN_STOCK
from ..patching.pending import Activation, Pending, value
from .children import call
from .norm_modulate import fusable_rms, norm

VIDEO_PATH = "vae"


def takes_video(x: Tensor) -> bool:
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
        return takes_video(x) and ops.supports(x.shape[4]) and is_uniform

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

    def through(self, module: nn.Module, *arguments: Any, **keywords: Any) -> None:
        result = call(module, self, *arguments, **keywords)
        if result is not self:
            self.set(value(result).movedim(1, -1))


def on_video(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a patch of a function that takes a `Video` first."""

    @functools.wraps(forward)
    def run(module: nn.Module, x: Activation | None = None, /, *args: Any, **kwargs: Any) -> Any:
        if x is None or not takes_video(x.like if isinstance(x, Pending) else x):
            return RUN_STOCK
        return forward(module, x if isinstance(x, Video) else Video(value(x).movedim(1, -1)), *args, **kwargs)

    return run


def channel_norm(module: nn.Module, x: Any = None, /, **keywords: Any) -> Any:
    """The patch of a norm that an autoencoder calls with the channels last."""
    return norm(module, x) if isinstance(x, Tensor) and not keywords and takes_video(x) else RUN_STOCK


def folded(module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
    """The patch of a module that is of use only as a part of its parent's."""
    return RUN_STOCK


class ChannelNormSpec(NamedTuple):
    """For an RMS norm that is called with the channels first."""

    # From the module and the number of channels to the weight and eps, or to None if it is no such norm.
    read: Callable[[Any, int], tuple[Tensor | None, float] | None]


class Activate(NamedTuple):
    """`silu(rmsnorm(x) * weight * (1 + scale) + shift)`."""

    weight: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None
    eps: float = 0.0


def activate(video: Video, step: Activate, keep_input: bool) -> Tensor | None:
    """With `keep_input` it returns its input, added up."""
    x, return_sum = video.x, keep_input and not video.is_added()
    out, total = ops.norm_pad_frames(x, video.bias, video.residual, *step, 0, 0, return_sum)
    video.set(out)
    return total if return_sum else x if keep_input else None


class NormStep(NamedTuple):
    """A norm over the channels, its modulation, and an activation."""

    norm: nn.Module
    activation: nn.Module
    modulation: tuple[Tensor, ...] = ()  # (shift, scale) with the channels last, or empty
    channels_first: bool = False  # as the norm takes them

    def _read(self, x: Tensor) -> tuple[Tensor | None, float] | None:
        if not self.channels_first:
            found = fusable_rms(self.norm, x)
            return None if found is None else (found.weight, found.eps)
        mark = bare_mark(self.norm)
        if mark is None or type(mark.spec) is not ChannelNormSpec:
            return None
        return mark.spec.read(self.norm, x.shape[4])

    def fusable(self, video: Video) -> Activate | None:
        x, found = video.x, self._read(video.x)
        if found is None or not (video.fits_kernels() and is_stock(self.activation, nn.SiLU)):
            return None
        (weight, eps), (shift, scale) = found, self.modulation or (None, None)
        if not are_alike(x, weight, shift, scale) or any(
            each.shape != (x.shape[0], 1, 1, 1, x.shape[4]) for each in self.modulation
        ):
            return None
        return Activate(None if weight is None else weight.flatten(), scale, shift, eps)

    def call_modules(self, video: Video) -> Tensor:
        """Returns the video as it was, added up."""
        x = self.norm(video.value()).movedim(1, -1) if self.channels_first else self.norm(video.total())
        kept = video.x
        if self.modulation:
            x = x * (1 + self.modulation[1]) + self.modulation[0]
        video.set(self.activation(x.movedim(-1, 1).contiguous()).movedim(1, -1))
        return kept


class Filters(NamedTuple):
    """A convolution in three dimensions that pads with zeros."""

    weight: Tensor
    bias: Tensor | None
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def with_channels_last(self) -> Tensor:
        weight, taps = self.weight, self.weight.shape[2:]
        if (
            weight.is_contiguous()
            and taps.numel() > 1
            and ops.supports_filters(weight.shape[1], taps.numel())
        ):
            return ops.transpose_filters(weight.flatten(2)).unflatten(1, taps)
        return weight.movedim(1, -1)

    def apply(self, video: Video, outputs: int = 0) -> None:
        """PyTorch would add the bias in a pass of its own, so it is left for the next kernel.

        With `outputs`, cuDNN gets that many filters and all of the video's channels; zeros make up the rest.
        """
        x, weight, count = video.total(), self.with_channels_last(), self.weight.shape[0]
        if outputs:
            weight = nn.functional.pad(weight, (0, x.shape[4] - weight.shape[4], *(0,) * 7, outputs - count))
        geometry = self.stride, self.padding, self.dilation
        # Not through `functional`: what replaces one of its convolutions must not get the other's layers.
        if (weight.shape[1], self.stride[0], self.padding[0]) == (1, 1, 0) and weight.shape[2] > 1:
            images, weight = x.flatten(0, 1).movedim(-1, 1), weight[:, 0].contiguous().movedim(-1, 1)
            stride, padding, dilation = (each[1:] for each in geometry)
            result = torch.conv2d(images, weight, None, stride, padding, dilation, self.groups)
            result = result.movedim(1, -1).unflatten(0, x.shape[:2])
        else:
            result = torch.conv3d(x.movedim(-1, 1), weight.movedim(-1, 1), None, *geometry, self.groups)
            result = result.movedim(1, -1)
        video.set(result[..., :count] if outputs else result, self.bias)


def plain_filters(conv: Any, x: Tensor, cls: type = nn.Conv3d, padding_mode: str = "zeros") -> Filters | None:
    """An `nn.Conv2d` takes each frame by itself."""
    parameters = plain_parameters(conv, cls)
    if parameters is None or conv.padding_mode != padding_mode or isinstance(conv.padding, str):
        return None
    if not are_alike(x, *parameters):
        return None
    weight, bias = parameters
    if cls is nn.Conv2d:
        geometry = (1, *conv.stride), (0, *conv.padding), (1, *conv.dilation)
        return Filters(weight.unsqueeze(2), bias, *geometry, conv.groups)
    return Filters(weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups)


def convolve(video: Video, conv: nn.Module) -> None:
    """`conv(video)`, whatever kind of module that is."""
    filters = plain_filters(conv, video.x)
    if filters is None:
        video.through(conv)
    else:
        filters.apply(video)
