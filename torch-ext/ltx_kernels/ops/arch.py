"""A switch that makes `attention` and `linear` run an older card's kernels, so that tests can."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

forced = 0


@contextlib.contextmanager
def force(arch: int) -> Iterator[None]:
    """80 or 75 for those cards, 70 for the plain kernels, 0 for this card's own."""
    global forced  # noqa: PLW0603
    before, forced = forced, arch
    try:
        yield
    finally:
        forced = before
