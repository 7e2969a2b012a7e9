"""One pass between convolutions that take a video in chunks, each with the last frames of the one before."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..ops import conv as ops
from ..patching.guards import are_alike, bare_mark, has_stock_base, is_stock, own_parameters
from ..patching.patch import RUN_STOCK
from .video import Activate, Filters, NormStep, Video, activate, plain_filters

# cuDNN is so slow at Wan's 96 channels that it is faster at 128, the rest being zeros.
PADDED_CHANNELS = {96: 128}

CACHED_FRAMES = 2
# The spec of a subclass of `nn.Upsample` that only changes dtypes around it.
DOUBLES_PIXELS = "doubles pixels"


class ChunkConvSpec(NamedTuple):
    """For a subclass of `nn.Conv3d` that puts the frames it is given before x, and pads with zeros."""

    padding: Callable[[Any], tuple[int, ...]]  # from the module to the argument of `functional.pad`


class FrameCache(NamedTuple):
    """The stock code's two lists, with the stock shapes: either code can go on from the other's entries."""

    slots: list[Any] | None
    position: list[int]

    def peek(self) -> Any:
        return None if self.slots is None else self.slots[self.position[0]]

    def replace(self, entry: Any) -> None:
        """Moves on to the next slot."""
        if self.slots is not None:
            self.slots[self.position[0]] = entry
            self.position[0] += 1


def _filters_of(conv: Any, spec: ChunkConvSpec, x: Tensor) -> tuple[Filters, int] | None:
    """Also the number of frames before. cuDNN pads the height and the width as it goes."""
    parameters = own_parameters(conv) if has_stock_base(conv, nn.Conv3d) else None
    if parameters is None or not are_alike(x, *parameters):
        return None
    left, right, top, bottom, before, after = spec.padding(conv)
    if (left, top, after) != (right, bottom, 0) or min(left, top, before) < 0:
        return None
    is_dense = conv.groups == 1 and parameters[0].shape[1] == x.shape[4]
    if conv.padding_mode != "zeros" or conv.padding != (0, 0, 0) or not is_dense:
        return None
    return Filters(*parameters, conv.stride, (0, top, left), conv.dilation, conv.groups), before


def _continues(history: Any, x: Tensor, before: int) -> bool:
    if history is None:
        return True
    batch, _, height, width, channels = x.shape
    return (
        are_alike(x, history)
        and history.dim() == 5
        and 0 < history.shape[2] <= before
        and history.shape == (batch, channels, history.shape[2], height, width)
    )


def _outputs_of(filters: Filters) -> int:
    """As `Filters.apply` takes them."""
    outputs, inputs = filters.weight.shape[:2]
    is_padded = outputs in PADDED_CHANNELS or inputs in PADDED_CHANNELS
    return PADDED_CHANNELS.get(outputs, outputs) if is_padded else 0


def _prepend(
    video: Video, history: Any, step: Activate | None, before: int, tail_frames: int, keep_input: bool
) -> tuple[Any, Tensor]:
    """Returns the input, added up, if asked; and the last frames of the result."""
    x, past = video.x, None if history is None else history.movedim(1, -1)
    if not video.fits_kernels():
        parts = [video.total()] if past is None else [past, video.total()]
        zeros = x.new_zeros((x.shape[0], before - (0 if past is None else past.shape[1]), *x.shape[2:]))
        video.set(torch.cat([zeros, *parts], dim=1))
        return None, video.x[:, video.x.shape[1] - tail_frames :].clone()
    return_sum, (weight, _, _, eps) = keep_input and not video.is_added(), step or Activate()
    channels = PADDED_CHANNELS.get(x.shape[4], x.shape[4])
    sizes = before, tail_frames, channels
    out, total, tail = ops.prepend_frames(
        x, video.bias, video.residual, past, weight, eps, step is not None, *sizes, return_sum
    )
    video.set(out)
    return total if return_sum else x if keep_input else None, tail


def _sees_one_frame(filters: Filters, video: Video, history: Any, before: int) -> bool:
    """As in an image, or a video's first chunk: all but the filters' last frame would meet only zeros."""
    is_alone = history is None and video.x.shape[1] == 1
    return is_alone and filters.weight.shape[2] == before + 1 and filters.dilation[0] == 1


def chunk_conv(conv: Any, spec: ChunkConvSpec, video: Video, history: Any) -> Video | None:
    """The patch of a module with that spec."""
    found = _filters_of(conv, spec, video.x)
    if found is None or (found[1] > 0 and not _continues(history, video.x, found[1])):
        return RUN_STOCK
    filters, before = found
    if before > 0:
        _prepend(video, history, None, before, 0, False)
    filters.apply(video, _outputs_of(filters) if before > 0 else 0)
    return video


def _call_with_history(video: Video, conv: nn.Module, cache: FrameCache, history: Tensor | None) -> None:
    if cache.slots is None:
        video.through(conv)
        return
    tail = video.total()[:, -CACHED_FRAMES:].movedim(-1, 1).clone(memory_format=torch.contiguous_format)
    if history is None:
        video.through(conv, *((None,) if cache.peek() is None else ()))
    else:
        if tail.shape[2] < CACHED_FRAMES:
            tail = torch.cat([history[:, :, -1:].to(tail.device), tail], dim=2)
        video.through(conv, history.contiguous())
    cache.replace(tail)


def cached_conv(
    video: Video, conv: Any, cache: FrameCache, step: NormStep | None = None, keep_input: bool = False
) -> Any:
    """`conv(step(video))` after the cache's next frames, which the last ones that `conv` sees then replace.

    With `keep_input`, which needs a step, it returns its input, added up. An entry that is no tensor stands
    for no frames.
    """
    history, mark, kept = cache.peek(), bare_mark(conv), None
    history = history if isinstance(history, Tensor) else None
    fused = None if step is None else step.fusable(video)
    if step is not None and fused is None:
        kept = step.call_modules(video)
        kept = kept if keep_input else None
    spec = None if mark is None else mark.spec
    found = _filters_of(conv, spec, video.x) if type(spec) is ChunkConvSpec else None
    if found is None or found[1] != CACHED_FRAMES or not _continues(history, video.x, CACHED_FRAMES):
        if fused is not None:
            kept = activate(video, fused, keep_input)
        _call_with_history(video, conv, cache, history)
        return kept

    (filters, before), channels = found, video.x.shape[4]
    if _sees_one_frame(filters, video, history, before):
        filters, before = filters._replace(weight=filters.weight[:, :, -1:]), 0
    tail_frames = 0 if cache.slots is None else before
    total, tail = _prepend(video, history, fused, before, tail_frames, keep_input and fused is not None)
    cache.replace((tail if before else video.x[..., :channels]).movedim(-1, 1))
    del history
    filters.apply(video, _outputs_of(filters))
    return kept if fused is None else total


def _doubles_pixels(module: Any) -> bool:
    mark = bare_mark(module)
    return (
        mark is not None
        and mark.spec is DOUBLES_PIXELS
        and has_stock_base(module, nn.Upsample)
        and module.mode in ("nearest", "nearest-exact")
        and module.scale_factor in (2, (2, 2))
        and (module.size, module.align_corners) == (None, None)
    )


def resample_frames(video: Video, layers: Any) -> None:
    """Gives each frame to `layers` as an image: an upsampling or a padding, and then a convolution."""
    pair: Any = layers if is_stock(layers, nn.Sequential) and len(layers) == 2 else (None, None)
    first, conv = pair
    filters = None if conv is None else plain_filters(conv, video.x, nn.Conv2d)
    if filters is not None and video.fits_kernels() and _doubles_pixels(first):
        video.set(ops.double_pixels(video.x, video.bias, video.residual))
        filters.apply(video)
    elif filters is not None and is_stock(first, nn.ZeroPad2d):
        video.set(nn.functional.pad(video.total(), (0, 0, *first.padding), value=first.value))
        filters.apply(video)
    else:
        counts = video.x.shape[:2]
        video.set(video.total().movedim(-1, 2).contiguous().movedim(2, -1))
        video.set(layers(video.x.movedim(-1, 2).flatten(0, 1)).unflatten(0, counts).movedim(2, -1))
