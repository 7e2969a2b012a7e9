"""Sends the calls of marked instances from a class's method to their mark.

Only a class can bind a method to whichever instance it is looked up on. A callable set on the instance would
have to hold it, which keeps the weights alive and makes a shallow copy run the original.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

import torch
from torch import nn

MARK = "_ltx_kernels"  # the one attribute that a patched module gains

_SLOTS: dict[Any, tuple[Any, str, Any]] = {}  # where each dispatcher was put


def is_dispatcher(function: object) -> bool:
    """Of any loaded copy of this package. `functools.wraps` hands attributes on, hence the identity."""
    return isinstance(function, FunctionType) and vars(function).get("_ltx_kernels_dispatcher") is function


def original(function: Any) -> Any:
    """Beneath its decorators and its dispatcher."""
    function = inspect.unwrap(function, stop=is_dispatcher)
    return function.stock if is_dispatcher(function) else function


@functools.cache
def _dispatcher(stock: Any) -> Any:
    key, is_traced = MARK, torch.compiler.is_dynamo_compiling  # it will not have this file's globals

    def dispatch(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # A failing `getattr` is slow, but torch.compile guards no lookup in `__dict__`.
        mark = getattr(self, key, None) if is_traced() else self.__dict__.get(key)
        while mark is not None and mark.stock is not stock:
            mark = mark.next
        if mark is None:
            return stock(self, *args, **kwargs)
        return mark.run(self, *args, **kwargs)

    # torch.compile counts recompilations by code object, and TorchScript looks names up in the globals.
    code = dispatch.__code__.replace(co_name=f"dispatch_{stock.__qualname__.replace('.', '_')}")
    dispatcher: Any = FunctionType(code, stock.__globals__, closure=dispatch.__closure__)
    functools.update_wrapper(dispatcher, stock)
    vars(dispatcher).update(_ltx_kernels_dispatcher=dispatcher, stock=stock, diversion=lambda: None)
    return dispatcher


def _innermost_slot(owner: type, name: str) -> tuple[Any, str, Any] | None:
    """(holder, attribute, decorator): the class itself, or the closure cell of its innermost decorator."""
    slot = owner, name, None
    function = vars(owner)[name]
    while not is_dispatcher(function) and hasattr(function, "__wrapped__"):
        inner = function.__wrapped__
        cells = [
            cell
            for cell in getattr(function, "__closure__", None) or ()
            if cell != CellType()
            and (
                cell.cell_contents is inner
                or (is_dispatcher(cell.cell_contents) and cell.cell_contents.stock is inner)
            )
        ]
        if len(cells) != 1:
            return None
        slot, function = (cells[0], "cell_contents", function), cells[0].cell_contents
    return slot if isinstance(function, FunctionType) else None


def can_divert(owner: type, name: str) -> bool:
    return _innermost_slot(owner, name) is not None


class Diversion:
    """Each mark holds one, so its life shows whether any instance still needs the dispatcher."""

    def __init__(self, dispatcher: Any) -> None:
        self.dispatcher, self.stock = dispatcher, dispatcher.stock


def divert(owner: type, name: str, *, is_model: bool = False) -> Diversion:
    """accelerate's `unwrap_model` binds a model to the end of `__wrapped__`; `is_model` makes that ours."""
    slot = _innermost_slot(owner, name)
    assert slot is not None
    holder, attribute, decorator = slot
    current = getattr(holder, attribute)
    dispatcher = current if is_dispatcher(current) else _dispatcher(current)
    diversion = dispatcher.diversion()
    if diversion is None:
        diversion = Diversion(dispatcher)
        dispatcher.diversion = weakref.ref(diversion)
    _SLOTS[dispatcher] = slot
    setattr(holder, attribute, dispatcher)
    if is_model and decorator is not None:
        dispatcher.__signature__ = inspect.signature(dispatcher.stock)
        vars(dispatcher).pop("__wrapped__", None)
        decorator.__wrapped__ = dispatcher
    return diversion


def restore_unused() -> None:
    """Not when the last mark dies: the collector could run in the middle of torch.compile's tracing."""
    for dispatcher, (holder, attribute, decorator) in list(_SLOTS.items()):
        if dispatcher.diversion() is None and getattr(holder, attribute) is dispatcher:
            del _SLOTS[dispatcher]
            setattr(holder, attribute, dispatcher.stock)
            if decorator is not None:
                decorator.__wrapped__ = dispatcher.stock


class Mark:
    """What a patched module holds. It never holds the module, so copies of the module share it."""

    def __init__(self, diversion: Diversion) -> None:
        self.diversion, self.stock = diversion, diversion.stock
        self.next: Mark | None = None  # of another method of the same module
        self._kept: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()

    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def chain(self) -> list[Mark]:
        return [self] if self.next is None else [self, *self.next.chain()]

    def kept(self, module: nn.Module, make: Callable[[], Any]) -> Any:
        """What one module keeps from call to call, until it is freed or unpatched."""
        found = self._kept.get(module)
        return self._kept.setdefault(module, make()) if found is None else found

    def release(self, module: nn.Module) -> None:
        self._kept.pop(module, None)

    def __deepcopy__(self, memo: dict[int, Any]) -> Mark:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled model is the stock model: it must open where this build does not exist."""
        return type(None), ()
