"""What a model keeps from one call for the next. Whoever takes it has it alone."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Sequence
from typing import Generic, TypeVar

from torch import Tensor

from .recording import Recorder

Step = TypeVar("Step")


class Shelf(Generic[Step]):
    def __init__(self) -> None:
        # A deque's append and pop are atomic. A lock could deadlock with the weak references' callback.
        self._kept: deque[tuple[Recorder, Step | None, object]] = deque(maxlen=1)

    def take(self) -> tuple[Recorder, Step | None]:
        try:
            return self._kept.pop()[:2]
        except IndexError:
            return Recorder(), None

    def put(self, recorder: Recorder, step: Step | None = None, parameters: Sequence[Tensor] = ()) -> None:
        """The step goes as soon as the memory of one of `parameters` does."""
        parameters = () if step is None else parameters
        alarms = [weakref.ref(each.untyped_storage(), self._drop_step) for each in parameters]
        self._kept.append((recorder, step, alarms))

    def clear(self) -> None:
        self._kept.clear()

    def _drop_step(self, _: object) -> None:
        self.put(self.take()[0])
