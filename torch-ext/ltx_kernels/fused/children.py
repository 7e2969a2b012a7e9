"""How a patch calls a child."""

from __future__ import annotations

from typing import Any

from torch import nn

from ..patching.guards import bare_mark, is_idle_dropout
from ..patching.patch import RUN_STOCK
from ..patching.pending import value


def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """`module(*args, **kwargs)`. Pass the arguments as the stock code does: a hook may be looking.

    A child that only runs its patch takes what is pending, and may return such a thing.
    """
    if type(module) is nn.Dropout and is_idle_dropout(module):
        return args[0]
    mark = bare_mark(module)
    result = RUN_STOCK if mark is None else mark.forward(module, *args, **kwargs)
    if result is not RUN_STOCK:
        return result
    return module(*[value(each) for each in args], **{name: value(each) for name, each in kwargs.items()})
