"""A result that is not computed yet, so that whoever uses it can do that in a kernel of its own."""

from __future__ import annotations

from typing import Any, Union

from torch import Tensor


class Pending:
    """It passes only between patches. Hooks, stock code and callers get its `value`."""

    shape: tuple[int, ...]
    like: Tensor  # has the value's device and, unless autocast is on, its dtype

    def value(self) -> Tensor:
        raise NotImplementedError

    def release(self) -> None:
        """Says that nothing will ask for the value again, though callers still hold this."""


Activation = Union[Tensor, Pending]


def value(x: Any) -> Any:
    return x if type(x) is Tensor or not isinstance(x, Pending) else x.value()  # the first test is for speed


def release(x: Activation) -> None:
    if isinstance(x, Pending):
        x.release()


def like(x: Activation) -> Tensor:
    return x if type(x) is Tensor or not isinstance(x, Pending) else x.like
