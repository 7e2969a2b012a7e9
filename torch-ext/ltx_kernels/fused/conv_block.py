"""One pass between convolutions that pad a video by repeating its first and last frames."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..ops import conv as ops
from ..patching.guards import are_alike, bare_mark
from ..patching.patch import RUN_STOCK
from .video import Activate, Filters, NormStep, Video, activate, convolve, plain_filters


class CausalConvSpec(NamedTuple):
    """For a module that repeats the first and last frames, and then calls its `conv`."""

    padding: Callable[..., tuple[int, int]]  # from the module and its options to the frames before and after


def _padding_of(module: nn.Module, options: dict[str, Any]) -> tuple[int, int] | None:
    mark = bare_mark(module)
    if mark is None or type(mark.spec) is not CausalConvSpec:
        return None
    return mark.spec.padding(module, **options)


def _reflected_filters(conv: Any, x: Tensor) -> Filters | None:
    """What is left of the convolution once a pixel has been reflected around each frame, if it does that."""
    filters = plain_filters(conv, x, padding_mode="reflect")
    if filters is None or tuple(conv._reversed_padding_repeated_twice) != (1, 1, 1, 1, 0, 0):
        return None
    return filters._replace(padding=(0, 0, 0)) if x.shape[2] > 1 and x.shape[3] > 1 else None


def _pad(
    video: Video, padding: tuple[int, int], reflects: bool, step: Activate | None, keep_input: bool
) -> Tensor | None:
    x, terms = video.x, (video.x, video.bias, video.residual)
    return_sum = keep_input and not video.is_added()
    if reflects:
        out, total = ops.reflect_pad(*terms, *(step or Activate()), step is not None, *padding, return_sum)
    elif step is not None:
        out, total = ops.norm_pad_frames(*terms, *step, *padding, return_sum)
    else:
        out = ops.pad_frames(*terms, *padding) if any(padding) or not video.is_added() else x
        x = total = out[:, padding[0] : out.shape[1] - padding[1]]
    video.set(out)
    return total if return_sum else x if keep_input else None


def _pad_and_convolve(
    video: Video, conv: nn.Module, padding: tuple[int, int], step: Activate | None, keep_input: bool
) -> Any:
    reflected = _reflected_filters(conv, video.x)
    kept = _pad(video, padding, reflected is not None, step, keep_input)
    if reflected is None:
        convolve(video, conv)
    else:
        reflected.apply(video)
    return kept


def causal_conv(module: Any, video: Video, padding: tuple[int, int]) -> Video | None:
    if not video.fits_kernels():
        return RUN_STOCK
    _pad_and_convolve(video, module.conv, padding, None, False)
    return video


def norm_activate_conv(
    video: Video, step: NormStep, conv: Any, keep_input: bool = False, **options: Any
) -> Any:
    """The options are `conv`'s. With `keep_input` it returns its input, added up."""
    fused, padding = step.fusable(video), _padding_of(conv, options)
    if fused is not None and padding is not None:
        return _pad_and_convolve(video, conv.conv, padding, fused, keep_input)
    kept = step.call_modules(video) if fused is None else activate(video, fused, keep_input)
    kept = kept if keep_input else None
    video.through(conv, **options)
    return kept


def _repeats_into(part: Tensor, repeats: Any, whole: Tensor) -> bool:
    return ops.supports(part.shape[4]) and whole.shape == (*part.shape[:4], part.shape[4] * repeats)


def conv_depth_to_space(
    video: Video, conv: Any, stride: tuple[int, int, int], residual_repeats: int | None, **options: Any
) -> Video:
    """Turns a causal convolution's channels into blocks of pixels, and drops the first frames of the result.

    The residual is the input, with its channels repeated.
    """
    padding, has_residual = _padding_of(conv, options), residual_repeats is not None
    if padding is not None and video.fits_kernels():
        skip = _pad_and_convolve(video, conv.conv, padding, None, has_residual)
    else:
        skip = video.total() if has_residual else None
        video.through(conv, **options)
    x = video.x
    if (
        stride == (2, 2, 2)
        and video.residual is None
        and are_alike(x, skip)
        and ops.supports_upsampling(x.shape[4])
        and (skip is None or _repeats_into(skip, residual_repeats, x))
    ):
        video.set(ops.depth_to_space(x, video.bias, skip))
        return video
    if skip is not None:
        video.add(skip.tile(residual_repeats))
    del x, skip
    blocks = video.total().unflatten(4, (-1, *stride)).permute(0, 1, 5, 2, 6, 3, 7, 4)
    video.set(blocks.flatten(5, 6).flatten(3, 4).flatten(1, 2)[:, stride[0] - 1 :])
    return video
