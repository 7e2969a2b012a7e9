"""What runs between convolutions. Videos are `[B, T, H, W, C]`."""

from __future__ import annotations

import torch
from torch import Tensor

from ..dispatch.limits import CHANNEL_MULTIPLE, MAX_CHANNELS, MAX_TAPS
from . import checks
from .activations import NO_ACTIVATION, SILU, activate
from .norms import normalize
from .registration import inference_op


def supports(channels: int) -> bool:
    return channels % CHANNEL_MULTIPLE == 0 and channels <= MAX_CHANNELS


def supports_upsampling(channels: int) -> bool:
    return channels % (8 * CHANNEL_MULTIPLE) == 0


def supports_filters(channels: int, taps: int) -> bool:
    return channels % CHANNEL_MULTIPLE == 0 and taps <= MAX_TAPS


def _like_padded(x: Tensor, bias: object, residual: object, before: int, after: int) -> Tensor:
    return x.new_empty((x.shape[0], before + x.shape[1] + after, *x.shape[2:]))


def _like_padded_and_sum(x: Tensor, *others: int) -> tuple[Tensor, Tensor]:
    before, after, return_sum = others[-3:]
    return _like_padded(x, None, None, before, after), x.new_empty(x.shape if return_sum else 0)


def _like_reflected(x: Tensor, *others: int) -> tuple[Tensor, Tensor]:
    before, after, return_sum = others[-3:]
    batch, frames, height, width, channels = x.shape
    out = x.new_empty((batch, before + frames + after, height + 2, width + 2, channels))
    return out, x.new_empty(x.shape if return_sum else 0)


def _like_prepended(x: Tensor, *others: int) -> tuple[Tensor, Tensor, Tensor]:
    before, tail_frames, channels, return_sum = others[-4:]
    out = x.new_empty((x.shape[0], before + x.shape[1], *x.shape[2:4], channels))
    tail = x.new_empty((x.shape[0], tail_frames, *x.shape[2:]))
    return out, x.new_empty(x.shape if return_sum else 0), tail


def _like_doubled(x: Tensor, *_: object) -> Tensor:
    batch, frames, height, width, channels = x.shape
    return x.new_empty((batch, frames, 2 * height, 2 * width, channels))


def _like_upsampled(x: Tensor, *_: object) -> Tensor:
    batch, frames, height, width, depth = x.shape
    return x.new_empty((batch, 2 * frames - 1, 2 * height, 2 * width, depth // 8))


def _like_transposed(weight: Tensor) -> Tensor:
    return weight.new_empty(weight.transpose(1, 2).shape)


def _total(x: Tensor, *others: Tensor | None) -> Tensor:
    return sum((each.float() for each in others if each is not None), x.float())


def _check(x: Tensor, is_supported: bool, rule: str, **others: Tensor | None) -> None:
    checks.require(is_supported, "x", rule)
    for name, other in others.items():
        if other is not None:
            checks.same_dtype(name, other, x)


def _check_video(x: Tensor, **others: Tensor | None) -> None:
    rule = (
        f"be [B, T, H, W, C], with a frame and a multiple of {CHANNEL_MULTIPLE} channels up to {MAX_CHANNELS}"
    )
    _check(x, x.dim() == 5 and x.shape[1] > 0 and supports(x.shape[4]), rule, **others)


def _norm_silu(
    total: Tensor, weight: Tensor | None, scale: Tensor | None, shift: Tensor | None, eps: float
) -> Tensor:
    values = normalize(total, weight, eps)
    if scale is not None:
        values = values * (1 + scale.float())
    return activate(_total(values, shift), SILU)


def _sum_or_empty(total: Tensor, x: Tensor, return_sum: bool) -> Tensor:
    return total.to(x.dtype, copy=True) if return_sum else x.new_empty(0)


def _repeat_ends(video: Tensor, before: int, after: int) -> Tensor:
    checks.require(before >= 0, "before", "not be negative")
    checks.require(after >= 0, "after", "not be negative")
    return torch.cat([video[:, :1]] * before + [video] + [video[:, -1:]] * after, dim=1)


@inference_op(_like_padded)
def pad_frames(x: Tensor, bias: Tensor | None, residual: Tensor | None, before: int, after: int) -> Tensor:
    _check_video(x, bias=bias, residual=residual)
    return _repeat_ends(_total(x, bias, residual).to(x.dtype), before, after)


@inference_op(_like_padded_and_sum)
def norm_pad_frames(
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    weight: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    eps: float,
    before: int,
    after: int,
    return_sum: bool,
) -> tuple[Tensor, Tensor]:
    """Scale and shift broadcast to `[B, 1, 1, 1, C]`. The second result is the sum, or empty."""
    _check_video(x, bias=bias, residual=residual, weight=weight, scale=scale, shift=shift)
    total = _total(x, bias, residual)
    activated = _norm_silu(total, weight, scale, shift, eps).to(x.dtype)
    return _repeat_ends(activated, before, after), _sum_or_empty(total, x, return_sum)


@inference_op(_like_reflected)
def reflect_pad(
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    weight: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    eps: float,
    normalized: bool,
    before: int,
    after: int,
    return_sum: bool,
) -> tuple[Tensor, Tensor]:
    """As `norm_pad_frames`, with the norm and SiLU optional, and a pixel reflected around each frame."""
    _check_video(x, bias=bias, residual=residual, weight=weight, scale=scale, shift=shift)
    checks.require(x.shape[2] > 1 and x.shape[3] > 1, "x", "have frames of at least 2 x 2 pixels")
    total = _total(x, bias, residual)
    values = (_norm_silu(total, weight, scale, shift, eps) if normalized else total).to(x.dtype)
    for dim in (2, 3):
        values = torch.cat([values.narrow(dim, 1, 1), values, values.narrow(dim, -2, 1)], dim)
    return _repeat_ends(values, before, after), _sum_or_empty(total, x, return_sum)


@inference_op(_like_prepended)
def prepend_frames(
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    history: Tensor | None,
    weight: Tensor | None,
    eps: float,
    normalized: bool,
    before: int,
    tail_frames: int,
    channels: int,
    return_sum: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The frames before are zeros, and then the history; zeros also fill the result up to `channels`.

    The second result is the sum, or empty. The third is the first's last frames, with x's channels.
    """
    _check_video(x, bias=bias, residual=residual, history=history, weight=weight)
    batch, frames, height, width, own = x.shape
    checks.require(own > 0, "x", "have a channel")
    checks.require(before >= 0, "before", "not be negative")
    is_short = history is None or (history.dim() == 5 and history.shape[1] <= before)
    checks.require(is_short, "history", "be a video that fits in the frames before")
    rule = f"be a multiple of {CHANNEL_MULTIPLE}, from x's up to {MAX_CHANNELS}"
    checks.require(channels >= own and supports(channels), "channels", rule)
    checks.require(0 <= tail_frames <= before + frames, "tail_frames", "be within the result")
    total = _total(x, bias, residual)
    out = x.new_zeros((batch, before + frames, height, width, channels))
    out[:, before:, :, :, :own] = _norm_silu(total, weight, None, None, eps) if normalized else total
    if history is not None:
        out[:, before - history.shape[1] : before, :, :, :own] = history
    tail = out[:, before + frames - tail_frames :, :, :, :own].clone()
    return out, _sum_or_empty(total, x, return_sum), tail


@inference_op(_like_doubled)
def double_pixels(x: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
    """Nearest-neighbour upsampling of each frame."""
    _check_video(x, bias=bias, residual=residual)
    return _total(x, bias, residual).to(x.dtype).repeat_interleave(2, dim=2).repeat_interleave(2, dim=3)


@inference_op(_like_upsampled)
def depth_to_space(x: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
    batch, frames, height, width, channels = x.shape
    _check(
        x,
        supports_upsampling(channels),
        f"have a multiple of {8 * CHANNEL_MULTIPLE} channels",
        bias=bias,
        residual=residual,
    )
    repeated = None if residual is None else residual.tile(channels // residual.shape[-1])
    corners = _total(x, repeated, bias).unflatten(4, (channels // 8, 2, 2, 2)).permute(0, 1, 5, 2, 6, 3, 7, 4)
    shuffled = corners.reshape(batch, 2 * frames, 2 * height, 2 * width, channels // 8)
    return shuffled[:, 1:].to(x.dtype, copy=True)


@inference_op(_like_transposed)
def transpose_filters(weight: Tensor) -> Tensor:
    rule = f"have a multiple of {CHANNEL_MULTIPLE} channels, and up to {MAX_TAPS} taps"
    checks.require(supports_filters(*weight.shape[1:]), "weight", rule)
    return weight.transpose(1, 2).clone(memory_format=torch.contiguous_format)


@inference_op()
def group_norm(
    x: Tensor,
    offset: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int,
    eps: float,
    silu: bool,
) -> Tensor:
    """x is `[B, C, ...]`; the offset, which is added first, broadcasts to `[B, C]`."""
    batch, channels = x.shape[:2]
    pixels = x.shape[2:].numel()
    _check(
        x,
        groups > 0 and channels % groups == 0,
        "have whole groups of channels",
        offset=offset,
        weight=weight,
        bias=bias,
    )

    def column(values: Tensor | None) -> Tensor | None:
        return None if values is None else values[..., None]

    values = _total(x.reshape(batch, channels, pixels), column(offset))
    values = normalize(values.reshape(batch, groups, channels // groups * pixels), None, eps, centered=True)
    values = values.reshape(batch, channels, pixels)
    values = _total(values if weight is None else values * weight.float()[:, None], column(bias))
    return activate(values, SILU if silu else NO_ACTIVATION).reshape(x.shape).to(x.dtype)
