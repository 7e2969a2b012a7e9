"""A causal convolution, with the norm, modulation and SiLU before it done by the pass that pads."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from ...ops.channels import norm_pad_frames, pad_frames, transpose_filters
from ...reference.channels import CHANNEL_MULTIPLE, MAX_TAPS
from ..norms import DiffusersRMSNorm, Norm, fusable_rmsnorm
from ..plain import are_alike, bare_patch, is_plain_silu, runs_stock
from .video import PATH, Stage, Video, takes_video


class ChannelNorm(DiffusersRMSNorm):
    path = PATH

    def norm(self, x: Tensor) -> Norm | None:
        return super().norm(x) if takes_video(x) else None


def is_plain_convolution(module: Any, x: Tensor) -> bool:
    return (
        type(module) is nn.Conv3d
        and runs_stock(module)
        and module.padding_mode == "zeros"
        and "weight" in module._parameters
        and "bias" in module._parameters
        and are_alike(x, module.weight, module.bias)
    )


def _channels_last(weight: Tensor) -> Tensor:
    """Or the weight itself, which PyTorch then converts if it has to."""
    taps = weight.shape[2:]
    if not weight.is_contiguous() or weight.shape[1] % CHANNEL_MULTIPLE or not 1 < taps.numel() <= MAX_TAPS:
        return weight
    return transpose_filters(weight.flatten(2)).unflatten(1, taps).movedim(-1, 1)


class CausalConvolution(Stage):
    summary = "channels last; padding, bias and residual in one pass"
    signatures = ("hidden_states",)
    reads = "kernel_size is_causal conv"

    def padding(self) -> tuple[int, int]:
        frames = self.module.kernel_size[0] - 1
        return (frames, 0) if self.module.is_causal else (frames // 2, frames // 2)

    def covers(self, video: Video, *_: Any) -> bool:
        return video.fits_kernels()

    def advance(self, video: Video, *_: Any) -> None:
        self.pad(video)
        self.convolve(video)

    def pad(self, video: Video) -> Tensor:
        """Returns the video as it was, added up."""
        before, after = self.padding()
        if before or after or not video.is_added():
            video.set(pad_frames(video.x, video.bias, video.residual, before, after))
        return video.x[:, before : video.x.shape[1] - after]

    def convolve(self, video: Video) -> None:
        """PyTorch would add the bias in a pass of its own, so it is left for the next kernel."""
        conv, padded = self.module.conv, video.channels_first()
        if not is_plain_convolution(conv, padded):
            video.set(conv(padded.contiguous()).movedim(1, -1))
            return
        result = nn.functional.conv3d(
            padded, _channels_last(conv.weight), None, conv.stride, conv.padding, conv.dilation, conv.groups
        )
        video.set(result.movedim(1, -1), conv.bias)


def modulations(embedding: Tensor, table: Tensor) -> tuple[Tensor, ...]:
    """Each row of the table plus its part of the `[B, n * C, ...]` embedding, with channels last."""
    return (embedding.unflatten(1, (len(table), -1)).movedim(2, -1) + table[:, None, None, None]).unbind(1)


def activate_and_convolve(
    video: Video,
    norm_module: nn.Module,
    modulation: tuple[Tensor, ...],
    activation: nn.Module,
    convolution: nn.Module,
    keep_input: bool = False,
) -> Tensor:
    """`modulation` is (shift, scale), or empty. With `keep_input` it returns its input, added up."""
    norm = fusable_rmsnorm(norm_module, video.x)
    shift, scale = modulation or (None, None)
    batch, channels = video.x.shape[0], video.x.shape[-1]
    if (
        norm is None
        or not video.fits_kernels()
        or not is_plain_silu(activation)
        or not are_alike(video.x, shift, scale)
        or any(each.shape != (batch, 1, 1, 1, channels) for each in modulation)
    ):
        kept = video.total()
        x = norm_module(kept)
        x = x if scale is None else x * (1 + scale) + shift
        video.set(activation(x.movedim(-1, 1).contiguous()).movedim(1, -1))
        video.through(convolution)
        return kept

    causal = bare_patch(convolution, CausalConvolution)
    before, after = (0, 0) if causal is None else causal.padding()
    return_sum = keep_input and not video.is_added()
    activated, kept = norm_pad_frames(
        video.x, video.bias, video.residual, norm.weight, scale, shift, norm.eps, before, after, return_sum
    )
    if keep_input and not return_sum:
        kept = video.x
    video.set(activated)
    if causal is None:
        video.through(convolution)
    else:
        causal.convolve(video)
    return kept
