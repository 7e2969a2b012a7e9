"""The probes' work in plain PyTorch: the peer to beat and, on wider tensors, the oracle."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from ..ops.quantized import E4M3, LARGEST

EPS = 1e-6


def rmsnorm(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], weight, EPS)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-high, low], dim=-1) * sin


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, causal: bool = False) -> Tensor:
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    group = q.shape[1] // k.shape[1]
    # Before sm_80 no fused backend takes grouped heads, and beating the unfused one would prove nothing.
    if group > 1 and q.is_cuda and torch.cuda.get_device_properties(q.device).major < 8:
        k, v, group = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1), 1
    out = functional.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=group > 1)
    return out.transpose(1, 2)


def norm_swiglu(x: Tensor, norm: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    x = rmsnorm(x, norm)
    return functional.silu(functional.linear(x, gate)) * functional.linear(x, up)


def norm_qkv_rope(x: Tensor, norm: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
    """It leaves the caches alone, so only our kernel can have put the right values there."""
    *weights, cos, sin, _, _ = others
    x, cos, sin = rmsnorm(x, norm), cos[:, None, None], sin[:, None, None]
    q, k, v = (functional.linear(x, each).view(len(x), 1, -1, cos.shape[-1]) for each in weights)
    return rope(q, cos, sin), rope(k, cos, sin), v


def _pad_frames(x: Tensor) -> Tensor:
    return torch.cat([x[:, :, :1], x, x[:, :, -1:]], dim=2)


def norm_and_convolve(_: Tensor, x: Tensor, scale: Tensor, shift: Tensor, filters: Tensor) -> Tensor:
    x = functional.rms_norm((x + x).movedim(1, -1), scale.shape, eps=EPS) * (1 + scale) + shift
    padded = _pad_frames(functional.silu(x).movedim(-1, 1))
    return functional.conv3d(padded, filters.unflatten(2, (3, 3, 3)), padding=(0, 1, 1))


def upsample(_: Tensor, x: Tensor, bias: Tensor) -> Tensor:
    corners = (x + x + bias[:, None, None, None]).unflatten(1, (-1, 2, 2, 2)).permute(0, 1, 5, 2, 6, 3, 7, 4)
    return _pad_frames(corners.flatten(6).flatten(4, 5).flatten(2, 3)[:, :, 1:])


def _norm_channels(x: Tensor) -> Tensor:
    return functional.silu(x * torch.rsqrt(x.float().square().mean(1, keepdim=True) + EPS)).to(x.dtype)


def norm_and_reflect(_: Tensor, x: Tensor) -> Tensor:
    return functional.pad(_pad_frames(_norm_channels(x + x)), (1, 1, 1, 1, 0, 0), mode="reflect")


def norm_and_prepend(_: Tensor, x: Tensor) -> Tensor:
    return functional.pad(torch.cat([x[:, :, :1], _norm_channels(x + x)], dim=2), (0, 0, 0, 0, 1, 0))


def group_norm(x: Tensor, offset: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.silu(functional.group_norm(x + offset[:, :, None, None], 32, weight, bias, EPS))


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """The oracle's rows, in fp32, are not rounded."""
    scales = x.abs().amax(-1).float() / LARGEST[E4M3]
    return (x / scales[..., None]).to(x.dtype if x.dtype == torch.float32 else E4M3), scales


def attention_fp8(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    return quantize(attention(q, k, v).flatten(2))


def linear_fp8(x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor) -> Tensor:
    scales = x_scales[:, None], weight_scales[None]
    if x.is_cuda and x.dtype == E4M3:
        return torch._scaled_mm(x, weight.T, *scales, bias, out_dtype=bias.dtype, use_fast_accum=True)
    return (x.float() @ weight.float().T * scales[0] * scales[1] + bias).to(bias.dtype)
