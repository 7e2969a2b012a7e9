"""What a GEMM's weights go through on every call: stored ones are widened, and adapters packed."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..dispatch.limits import MAX_PIECE_ELEMENTS, VECTOR_BYTES
from . import checks
from .registration import inference_op

STORAGE_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
SCALED_DTYPES = (torch.int8, torch.float8_e4m3fn)  # with a scale for each row
RANK_MULTIPLE = VECTOR_BYTES // 2


def supports(tensor: Tensor) -> bool:
    is_known = tensor.dtype in checks.DTYPES or tensor.dtype in STORAGE_DTYPES
    return is_known and tensor.is_contiguous() and tensor.numel() <= MAX_PIECE_ELEMENTS


def _check(name: str, tensors: list[Tensor], dtype: torch.dtype) -> None:
    checks.require(dtype in checks.DTYPES, "dtype", "be float16, bfloat16 or float32")
    checks.require(
        bool(tensors) and all(map(supports, tensors)),
        name,
        f"be contiguous floating-point tensors of at most {MAX_PIECE_ELEMENTS} elements",
    )


def _like_widened(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    return [each.new_empty(each.shape, dtype=dtype) for each in tensors]


@inference_op(_like_widened)
def widen(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    _check("tensors", tensors, dtype)
    return [each.to(dtype, copy=True) for each in tensors]


def supports_scaled(weight: Tensor, scales: Tensor) -> bool:
    return (
        weight.dtype in SCALED_DTYPES
        and weight.dim() == 2
        and weight.is_contiguous()
        and weight.numel() <= MAX_PIECE_ELEMENTS
        and (scales.numel(), scales.device) == (len(weight), weight.device)
        and scales.dtype in checks.DTYPES
        and scales.is_contiguous()
    )


@inference_op(lambda weight, scales, dtype: weight.new_empty(weight.shape, dtype=dtype))
def dequantize(weight: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    checks.require(supports_scaled(weight, scales), "scales", "have one for each 8-bit row of weight")
    return (weight.float() * scales.view(-1, 1)).to(dtype)


def _by_layer(items: list[Tensor], counts: list[int]) -> list[list[Tensor]]:
    return [items[end - count : end] for count, end in zip(counts, itertools.accumulate(counts))]


def padded_rank(rank: int) -> int:
    return -(-rank // RANK_MULTIPLE) * RANK_MULTIPLE


def _packed_rank(downs: list[Tensor], counts: list[int]) -> int:
    return padded_rank(max(sum(each.shape[0] for each in own) for own in _by_layer(downs, counts)))


def like_packed(
    downs: list[Tensor],
    ups: list[Tensor],
    scales: list[float],
    device_scales: list[Tensor],
    counts: list[int],
    widths: list[int],
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    rank, first = _packed_rank(downs, counts), downs[0]
    down = first.new_empty((len(counts) * rank, first.shape[1]), dtype=dtype)
    return down, down.new_empty((sum(widths), rank))


@inference_op(like_packed)
def pack_lora(
    downs: list[Tensor],
    ups: list[Tensor],
    scales: list[float],
    device_scales: list[Tensor],
    counts: list[int],
    widths: list[int],
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """The adapters of the layers of one input, as a `[layers * rank, K]` and an `[all N, rank]` matrix.

    Layer i has the next `counts[i]` adapters and `widths[i]` outputs. Its adapters become one of their summed
    ranks, padded with zeros. The scales go into the second matrix; `device_scales` may be empty.
    """
    _check("downs", downs, dtype)
    _check("ups", ups, dtype)
    checks.require(len(ups) == len(scales) == len(downs), "ups", "be as many as downs and scales")
    checks.require(
        sum(counts) == len(downs) and len(counts) == len(widths), "counts", "share out the adapters"
    )
    k, rank = downs[0].shape[-1], _packed_rank(downs, counts)
    checks.require(all(each.shape[1:] == (k,) for each in downs), "downs", "be [rank, K], with one K")
    factors: list[Any] = [scale * each.float() for scale, each in zip(scales, device_scales)]
    scaled = [up.float() * factor for up, factor in zip(ups, factors or scales)]
    all_downs, all_ups = [], []
    for own_downs, own_ups, n in zip(_by_layer(downs, counts), _by_layer(scaled, counts), widths):
        fits = all(up.shape == (n, len(down)) for down, up in zip(own_downs, own_ups))
        checks.require(fits, "ups", "be [N, rank]")
        down = torch.cat([scaled[0].new_empty(0, k), *(each.float() for each in own_downs)])
        up = torch.cat([scaled[0].new_empty(n, 0), *own_ups], dim=1)
        all_downs.append(functional.pad(down, (0, 0, 0, rank - len(down))))
        all_ups.append(functional.pad(up, (0, rank - len(down))))
    return torch.cat(all_downs).to(dtype), torch.cat(all_ups).to(dtype)
