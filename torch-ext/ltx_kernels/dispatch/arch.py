"""Makes attention and the GEMMs run an older card's kernels: in tests, and where a card's own are off."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import Tensor

from . import paths

GEMM = "product"  # the path's public name
MMA = 80

forced = 0


def choose(path: str, x: Tensor) -> int:
    """An op's `arch` argument. It keeps a GPU from the tcgen05 kernels unless that takes `path`."""
    if forced or not x.is_cuda:
        return forced
    device = x.device
    return MMA if paths.major(device) == paths.BLACKWELL and not paths.takes(path, device) else 0


@contextlib.contextmanager
def force(arch: int) -> Iterator[None]:
    """80 or 75 for those cards, 70 for the SIMT kernels, 0 for this card's own."""
    global forced  # noqa: PLW0603
    before, forced = forced, arch
    try:
        yield
    finally:
        forced = before
