"""A convolution whose windows do not overlap is a GEMM, which writes its tokens as rows at once."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from .video import plain_filters


def embed_patches(conv: nn.Module, video: Tensor) -> Tensor:
    """From `[B, C, T, H, W]` to `[B, tokens, width]`."""
    found = plain_filters(conv, video) if video.dim() == 5 else None
    if found is not None:
        weight, bias, steps, *geometry = found
        is_tiling = weight.shape[1:] == (video.shape[1], *steps) and geometry == [(0,) * 3, (1,) * 3, 1]
        if is_tiling and all(size >= step for size, step in zip(video.shape[2:], steps)):
            for axis, step in enumerate(steps, start=2):
                video = video.unfold(axis, step, step)
            rows = video.movedim(1, 4).flatten(4).flatten(1, 3)
            return torch.ops.aten.linear(
                rows, weight.flatten(1), bias
            )  # whatever `functional.linear` has become
    return conv(video).flatten(2).transpose(1, 2).contiguous()
