"""RMSNorm: a block holds whole rows, between one read and one write."""

import cuda.tile as ct
import torch
from torch import Tensor

from .common import ZERO, launch, power_of_two_from

BLOCK_ELEMENTS = 4096


# No TMA: with it the kernel takes 255 registers a thread, and few blocks fit on an SM.
@ct.kernel(occupancy=8)
def _kernel(
    x: ct.Array, weight: ct.Array, out: ct.Array, eps: float, rows: ct.Constant[int], width: ct.Constant[int]
) -> None:
    place = (ct.bid(0), 0)
    values = ct.astype(ct.load(x, place, (rows, width), padding_mode=ZERO, allow_tma=False), ct.float32)
    gains = ct.astype(ct.load(weight, (0,), (width,), padding_mode=ZERO, allow_tma=False), ct.float32)
    mean_square = ct.sum(values * values, 1, keepdims=True) / x.shape[1]
    ct.store(out, place, ct.astype(values * ct.rsqrt(mean_square + eps) * gains, out.dtype), allow_tma=False)


def rmsnorm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    flat = x.flatten(0, -2)
    out = torch.empty_like(flat)
    width = power_of_two_from(flat.shape[1])
    rows = max(BLOCK_ELEMENTS // width, 1)
    launch(_kernel, (ct.cdiv(len(flat), rows),), flat, weight, out, eps, rows, width)
    return out.view(x.shape)
