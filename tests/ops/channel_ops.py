"""The ops between convolutions: arguments for each, and its formula in any dtype."""

import torch
from torch.nn import functional as F

from tests.accuracy import assert_accurate, poison_next_outputs
from tests.emulator import Emulated


def _added(x, *others):
    for other in others:
        x = x if other is None else x + other
    return x


def _padded(video, before, after):
    frames = torch.arange(-before, video.shape[1] + after, device=video.device)
    return video[:, frames.clamp(0, video.shape[1] - 1)]


def pad_frames(x, bias, residual, before, after):
    return _padded(_added(x, bias, residual), before, after)


def norm_pad_frames(x, bias, residual, weight, scale, shift, eps, before, after, return_sum):
    total = _added(x, bias, residual)
    y = F.rms_norm(total, x.shape[-1:], weight, eps)
    y = _added(y if scale is None else y * (1 + scale), shift)
    return _padded(F.silu(y), before, after), total if return_sum else x.new_empty(0)


def _activated(x, bias, residual, weight, scale, shift, eps, normalized, return_sum):
    activated, total = norm_pad_frames(x, bias, residual, weight, scale, shift, eps, 0, 0, True)
    return activated if normalized else total, total if return_sum else x.new_empty(0)


def reflect_pad(x, bias, residual, weight, scale, shift, eps, normalized, before, after, return_sum):
    y, total = _activated(x, bias, residual, weight, scale, shift, eps, normalized, return_sum)
    reflected = F.pad(y.movedim(-1, 1), (1, 1, 1, 1, 0, 0), mode="reflect").movedim(1, -1)
    return _padded(reflected, before, after), total


def prepend_frames(
    x, bias, residual, history, weight, eps, normalized, before, tail_frames, channels, return_sum
):
    y, total = _activated(x, bias, residual, weight, None, None, eps, normalized, return_sum)
    y = y if history is None else torch.cat([history, y], dim=1)
    y = F.pad(y, (0, 0, 0, 0, 0, 0, before + x.shape[1] - y.shape[1], 0))
    return F.pad(y, (0, channels - x.shape[-1])), total, y[:, y.shape[1] - tail_frames :]


def double_pixels(x, bias, residual):
    rows, columns = (torch.arange(2 * size, device=x.device) // 2 for size in x.shape[2:4])
    return _added(x, bias, residual)[:, :, rows[:, None], columns]


def depth_to_space(x, bias, residual):
    batch, frames, height, width, channels = x.shape
    if residual is not None:
        residual = torch.cat([residual] * (channels // residual.shape[-1]), dim=-1)
    total = _added(x, bias, residual)
    out = x.new_empty(batch, 2 * frames, 2 * height, 2 * width, channels // 8)
    for corner in range(8):
        out[:, corner // 4 :: 2, corner // 2 % 2 :: 2, corner % 2 :: 2] = total[..., corner::8]
    return out[:, 1:]


def transpose_filters(weight):
    return torch.stack(weight.unbind(2), dim=1)


def group_norm(x, offset, weight, bias, groups, eps, silu):
    y = F.group_norm(x if offset is None else x + offset[..., None, None], groups, weight, bias, eps)
    return F.silu(y) if silu else y


FORMULAS = {
    each.__name__: each
    for each in (
        *(pad_frames, norm_pad_frames, reflect_pad, prepend_frames, double_pixels),
        *(depth_to_space, transpose_filters, group_norm),
    )
}
EMULATED = Emulated(
    list(FORMULAS),
    [
        "torch-ext/bindings/conv.cpp",
        *(
            f"kernel_src/conv/{name}.cu"
            for name in ("pad_frames", "gather_pixels", "depth_to_space", "filters", "group_norm")
        ),
    ],
)
SHAPES = {
    "pad_frames": (2, 3, 5, 7, 40),
    "norm_pad_frames": (2, 3, 5, 7, 264),
    "reflect_pad": (2, 2, 5, 7, 40),
    "prepend_frames": (2, 2, 5, 7, 24),
    "double_pixels": (2, 2, 3, 5, 40),
    "depth_to_space": (2, 3, 5, 7, 192),
    "transpose_filters": (5, 264, 27),
    "group_norm": (2, 12, 40, 30),
}


def arguments(name, dtype, device, shape=None):
    """With every optional argument given, in the schema's order."""
    shape = shape or SHAPES[name]

    def new(*sizes):
        return torch.randn(sizes).to(device, dtype)

    x, channels = new(*shape), shape[-1]
    if name == "transpose_filters":
        return {"weight": x}
    if name == "group_norm":
        vectors = {"offset": new(*shape[:2]), "weight": new(shape[1]), "bias": new(shape[1])}
        return {"x": x, **vectors, "groups": 4, "eps": 1e-5, "silu": True}
    if name == "depth_to_space":
        return {"x": x, "bias": new(channels), "residual": new(*shape[:-1], channels // 4)}
    summed, padding = {"x": x, "bias": new(channels), "residual": new(*shape)}, {"before": 1, "after": 1}
    if name == "pad_frames":
        return summed | padding
    if name == "double_pixels":
        return summed
    if name == "prepend_frames":
        norm = {"weight": new(channels), "eps": 1e-8, "normalized": True}
        sizes = {"before": 2, "tail_frames": 2, "channels": channels}
        return summed | {"history": new(shape[0], 1, *shape[2:])} | norm | sizes | {"return_sum": True}
    scale, shift = new(shape[0], 2, 1, 1, 1, channels).unbind(1)
    norm = {"weight": new(channels), "scale": scale, "shift": shift, "eps": 1e-8}
    if name == "reflect_pad":
        norm["normalized"] = True
    return summed | norm | padding | {"return_sum": True}


def call(k, name, given):
    return getattr(k.ops.conv, name)(*given.values())


def check(k, name, given):
    tensors = {key: each for key, each in given.items() if torch.is_tensor(each)}
    before = {key: each.clone() for key, each in tensors.items()}
    plain = FORMULAS[name](**given)
    oracle = FORMULAS[name](**given | {key: each.double() for key, each in tensors.items()})
    poison_next_outputs([plain] if torch.is_tensor(plain) else list(plain))
    x = next(iter(tensors.values()))
    terms = x.shape[1:].numel() // given["groups"] if name == "group_norm" else x.shape[-1]
    assert_accurate(call(k, name, given), plain, oracle, terms if "eps" in given else 1)
    assert all(torch.equal(before[key], tensors[key]) for key in tensors)
