from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .norms import normalize


def _rotate(values: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Interleaved tables may end in D/2: one value a pair."""
    half = values.shape[-1] // 2
    if not interleaved:
        partners = torch.cat([-values[..., half:], values[..., :half]], dim=-1)
    else:
        partners = torch.stack([-values[..., 1::2], values[..., ::2]], dim=-1).flatten(-2)
        if cos.shape[-1] == half:
            cos, sin = cos.repeat_interleave(2, dim=-1), sin.repeat_interleave(2, dim=-1)
    return values * cos.float() + partners * sin.float()


def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    return _rotate(x.float(), cos, sin, interleaved).to(x.dtype)


def rope_qk(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    return rope(q, cos, sin, interleaved), rope(k, cos, sin, interleaved)


def norm_rope_qk(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float,
    interleaved: bool,
) -> tuple[Tensor, Tensor]:
    return (
        _rotate(normalize(q, q_weight, eps), cos, sin, interleaved).to(q.dtype),
        _rotate(normalize(k, k_weight, eps), cos, sin, interleaved).to(k.dtype),
    )


def rope_3d(x: Tensor, height: int, width: int, axis_dims: Sequence[int], theta: float) -> Tensor:
    if x.numel() == 0:
        return x.clone()
    token = torch.arange(x.shape[1], device=x.device)
    positions = (token // (height * width), token // width % height, token % width)
    parts = []
    for position, dims in zip(positions, axis_dims):
        exponents = torch.arange(0, dims, 2, device=x.device, dtype=torch.float32) / dims
        parts.append(position[:, None] * theta**-exponents)
    angles = torch.cat(parts, dim=-1)[None, :, None]
    return rope(x, angles.cos(), angles.sin(), interleaved=True)
