"""Makes `attention` and `linear` run an older card's kernels: in tests, and where a card's own are off."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import Tensor

from . import paths

OWN, MMA = 0, 80

forced = OWN


def for_path(path: str, x: Tensor) -> int:
    """For a public op. Patches pass `OWN`: they reach a large product or prefill only if its path is on."""
    if forced or not x.is_cuda or paths.major(x.device) != paths.BLACKWELL:
        return forced
    return OWN if paths.takes(path, x.device) else MMA


@contextlib.contextmanager
def force(arch: int) -> Iterator[None]:
    """80 or 75 for those cards, 70 for the plain kernels, 0 for this card's own."""
    global forced  # noqa: PLW0603
    before, forced = forced, arch
    try:
        yield
    finally:
        forced = before
