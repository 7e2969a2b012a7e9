"""The kernels between convolutions, at the sizes of the video decoders and of SDXL, beside Inductor."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .case import Case, Result, Setting
from .rows import beside_inductor

Draw = Callable[..., torch.Tensor]


def _norm(new: Draw, shape: tuple[int, ...], adds: bool) -> list[Any]:
    scale, shift = new(2, shape[-1])
    return [new(*shape), new(shape[-1]), new(*shape) if adds else None, None, scale, shift, 1e-8, 1, 1, adds]


def _reflect(new: Draw, shape: tuple[int, ...]) -> list[Any]:
    return [new(*shape), new(shape[-1]), new(*shape), None, None, None, 1e-8, True, 1, 1, True]


def _prepend(new: Draw, shape: tuple[int, ...]) -> list[Any]:
    history, depth = new(shape[0], 2, *shape[2:]), shape[-1]
    return [new(*shape), new(depth), new(*shape), history, new(depth), 1e-8, True, 2, 2, depth, True]


def _upsample(new: Draw, shape: tuple[int, ...]) -> list[Any]:
    return [new(*shape), new(shape[-1]), new(*shape[:-1], shape[-1] // 4)]


def _group_norm(new: Draw, shape: tuple[int, ...]) -> list[Any]:
    return [new(*shape), new(*shape[:2]), new(shape[1]), new(shape[1]), 32, 1e-5, True]


# The op with a label, its arguments, and its true and tiny shapes.
OPS: list[tuple[str, Callable[..., list[Any]], tuple[int, ...], tuple[int, ...]]] = [
    ("norm_pad_frames", functools.partial(_norm, adds=False), (1, 49, 128, 192, 128), (1, 2, 2, 2, 8)),
    ("norm_pad_frames adding", functools.partial(_norm, adds=True), (1, 49, 128, 192, 128), (1, 2, 2, 2, 8)),
    ("norm_pad_frames adding", functools.partial(_norm, adds=True), (1, 13, 32, 48, 512), (1, 2, 2, 2, 8)),
    ("reflect_pad adding", _reflect, (1, 49, 128, 192, 128), (1, 2, 2, 2, 8)),
    ("prepend_frames adding", _prepend, (1, 4, 480, 832, 96), (1, 2, 2, 2, 8)),
    ("depth_to_space", _upsample, (1, 25, 64, 96, 1024), (1, 2, 2, 2, 64)),
    ("transpose_filters", lambda new, shape: [new(*shape)], (1024, 1024, 27), (2, 8, 27)),
    ("group_norm", _group_norm, (2, 320, 128, 128), (2, 64, 4, 4)),
    ("group_norm", _group_norm, (2, 1280, 32, 32), (2, 64, 4, 4)),
]


def _prepare(index: int, setting: Setting) -> Callable[[], Result]:
    label, arguments, true, tiny = OPS[index]

    def new(*sizes: int) -> torch.Tensor:
        return torch.randn(sizes, device=setting.device, dtype=torch.bfloat16)

    return beside_inductor(
        setting, "conv", label.split()[0], lambda: arguments(new, tiny if setting.tiny else true)
    )


def cases() -> Iterator[Case]:
    for index, (label, _, shape, _) in enumerate(OPS):
        yield Case(f"conv {label} {','.join(map(str, shape))}", functools.partial(_prepare, index))
