"""Remembers which classes run their stock code, so that asking about a child costs a few bytecodes.

Small steps wait for Python. One comparison, whenever someone else's code calls ours, covers all the classes.
"""

from __future__ import annotations

from itertools import repeat
from operator import itemgetter
from typing import Any, NamedTuple

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as torch_module

from .stock_code import StockCode

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_global_hooks = itemgetter(*(f"_global{name}" for name in _HOOKS))


class _Trusted(NamedTuple):
    overrides: dict[type, tuple[str, ...]]  # by class, the attributes that an instance must not have
    holders: tuple[Any, ...] = ()
    names: tuple[str, ...] = ()
    values: tuple[Any, ...] = ()


_trusted = _Trusted({})  # replaced as a whole, for the sake of other threads


def look_again() -> None:
    global _trusted  # noqa: PLW0603
    if not is_dynamo_compiling():
        _, holders, names, values = _trusted
        if (
            any(_global_hooks(vars(torch_module)))
            or tuple(map(getattr, holders, names, repeat(None))) != values
        ):
            _trusted = _Trusted({})


def trust(module: nn.Module, code: StockCode) -> None:
    """Its class, once a call of this module has been found to run `code` and nothing else."""
    global _trusted  # noqa: PLW0603
    if not is_dynamo_compiling() and type(module) is code.cls and code.cls not in _trusted.overrides:
        overrides, *known = _trusted
        places = dict.fromkeys((*zip(*known), *code.places))
        _trusted = _Trusted(
            {**overrides, type(module): (*code.methods, "forward", "_compiled_call_impl")}, *zip(*places)
        )


def has_trusted_class(module: nn.Module) -> bool:
    """As `is_trusted`, for a caller that looks at the module's hooks and its own `forward` itself."""
    overrides = _trusted.overrides.get(type(module))
    return overrides is not None and module.__dict__.keys() & overrides <= {"forward"}


def is_trusted(module: nn.Module) -> bool:
    """If so, calling the module runs its class's `forward`, whose helpers are stock, and nothing else."""
    if is_dynamo_compiling():
        return False
    overrides, own = _trusted.overrides.get(type(module)), module.__dict__
    return overrides is not None and not (
        own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or not own.keys().isdisjoint(overrides)
    )
