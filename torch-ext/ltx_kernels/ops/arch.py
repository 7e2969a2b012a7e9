"""Makes `attention` and `linear` run an older card's kernels: in tests, and where a card's own are off."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from . import paths

MMA = 80

forced = 0


def switched(path: str, op: Callable[..., Any]) -> Callable[..., Any]:
    """`op`, whose last argument is an arch, kept from the tcgen05 kernels unless the GPU takes `path`."""

    def call(x: Tensor, *others: object) -> Any:
        is_blackwell = x.is_cuda and paths.major(x.device) == paths.BLACKWELL
        if is_blackwell and not paths.takes(path, x.device):
            return op(x, *others[:-1], others[-1] or MMA)
        return op(x, *others)

    return call


@contextlib.contextmanager
def force(arch: int) -> Iterator[None]:
    """80 or 75 for those cards, 70 for the plain kernels, 0 for this card's own."""
    global forced  # noqa: PLW0603
    before, forced = forced, arch
    try:
        yield
    finally:
        forced = before
