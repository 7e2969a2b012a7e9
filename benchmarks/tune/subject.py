"""What the tool needs to know of a kernel at one shape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from ..case import relative_error

# A harness's `run`: device pointers, sizes, and nothing returned unless it raises.
Launch = Callable[[Sequence[Tensor | None], Sequence[int]], None]


class Subject(Protocol):
    harness: Path  # includes config.h, and exports `const char* run(void**, int*, stream)`
    macros: dict[str, int]  # for config.h
    label: str
    peer_name: str
    has_cutile: bool
    flops: float
    bytes: int

    def inputs(self) -> tuple[Any, ...]: ...

    def ours(self, launch: Launch, *inputs: Any) -> Tensor: ...

    def peer(self, *inputs: Any) -> Tensor: ...

    def cutile(self, *inputs: Any) -> Tensor: ...

    def fault(self, result: Tensor, *inputs: Any) -> str | None:
        """How the result differs from the fp64 oracle, if by too much."""


def judge(result: Tensor, theirs: Tensor, exact: Tensor, sample: Any) -> str | None:
    """`exact` is the oracle's value of `result[sample]`; the peer's result covers the rest."""
    error, usual = (relative_error(each[sample], exact) for each in (result, theirs))
    apart = relative_error(result, theirs)
    if error <= 2 * usual and apart <= 2**-7:
        return None
    return (
        f"error {error:.2g} where the peer has {usual:.2g}; {apart:.2g} from the peer over the whole result"
    )
