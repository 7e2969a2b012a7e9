"""What a model keeps from one call for the next. Whoever takes it has it alone."""

from __future__ import annotations

import functools
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

Step = TypeVar("Step")


class GraphCache(Generic[Step]):
    def __init__(self) -> None:
        # A deque's append and pop are atomic. A lock could deadlock with the weak references' callback.
        self._kept: deque[tuple[Step, object]] = deque(maxlen=1)

    def take(self) -> Step | None:
        try:
            return self._kept.pop()[0]
        except IndexError:
            return None

    def put(self, step: Step, storages: Sequence[Any]) -> None:
        """The step goes as soon as one of the weights' `storages` does."""
        drop = functools.partial(_drop, weakref.ref(self))  # a bound method would close a cycle
        if None not in storages:
            self._kept.append((step, [weakref.ref(each, drop) for each in storages]))


def _drop(graph_cache: weakref.ref[GraphCache[Any]], _: object) -> None:
    if (alive := graph_cache()) is not None:
        alive.take()
