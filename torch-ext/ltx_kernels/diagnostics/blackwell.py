"""The branches of the tcgen05 kernels that the other probes miss: no GPU but the user's has tested them."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from ..dispatch.paths import BLACKWELL
from ..ops import gemm
from ..ops.activations import SILU
from ..ops.attention import attention
from ..ops.gemm import linear
from . import stock
from .trial import Probe

WINDOW, STALE_KEYS = 900, 77


def _attend_to_cache(q: Tensor, k: Tensor, v: Tensor) -> Tensor | tuple[Tensor, Tensor]:
    lengths = q.new_full(q.shape[:1], k.shape[1] - STALE_KEYS, dtype=torch.int32)
    return attention(q, k, v, window=WINDOW, kv_lengths=lengths)


def _attend_to_band(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    k, v = k[:, :-STALE_KEYS], v[:, :-STALE_KEYS]
    lead = k.shape[1] - q.shape[1]
    band = q.new_ones((q.shape[1], k.shape[1]), dtype=torch.bool).tril(lead).triu(lead + 1 - WINDOW)
    return stock.attention(q, k, v, band)


def _cache(q: Tensor, kv: Tensor) -> tuple[Tensor, ...]:
    kv[:, :, -STALE_KEYS:] = torch.nan
    return (q[:, : kv.shape[2] - STALE_KEYS], *kv)


PROBES = (
    Probe(
        "attention",
        "sharp scores",  # their maxima keep rising, so the output is rescaled
        lambda new: (8 * new(1, 2500, 32, 128), *new(2, 1, 2500, 32, 128)),
        attention,
        stock.attention,
        only_on=BLACKWELL,
    ),
    Probe(
        "attention",
        "a window on a cache",
        lambda new: _cache(new(2, 2000, 32, 64), new(2, 2, 2300, 32, 64)),
        _attend_to_cache,
        _attend_to_band,
        only_on=BLACKWELL,
    ),
    Probe(
        "product",
        "SwiGLU",
        lambda new: (new(2000, 4096), *new.weight(2, 8192, 4096)),
        lambda x, gate, up: gemm.linear_glu(x, gate, None, up, None, SILU, None, None),
        lambda x, gate, up: functional.silu(functional.linear(x, gate)) * functional.linear(x, up),
        only_on=BLACKWELL,
    ),
    Probe(
        "product",
        "a gate for each token",
        lambda new: (*new(2, 5001, 2008), new(5001, 2056), new.weight(2008, 2056)),
        lambda residual, gate, *operands: linear(*operands, gate=gate, residual=residual),
        lambda residual, gate, *operands: torch.addcmul(residual, gate, functional.linear(*operands)),
        only_on=BLACKWELL,
    ),
)
