"""Notices that the modules behind a graph have changed: their attributes, hooks, code or tensors' places."""

from __future__ import annotations

import operator
import sys
import weakref
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_CONSTANTS = (int, float, str, tuple)


class GraphGuard:
    """It looks at every step, so it compares identities and leaves the loops to C."""

    def __init__(
        self,
        modules: Sequence[nn.Module],
        tensors: Sequence[Tensor],
        copied: Sequence[Tensor] = (),
        containers: Sequence[Any] = (),
    ) -> None:
        """The `copied` tensors must keep their values too, and `containers` their items."""
        configs = {id(each.config): each.config for each in modules if "config" in vars(each)}
        classes = set(map(type, modules))
        sources = {sys.modules.get(each.__module__, each) for each in classes}
        owners = [*modules, *classes, *sources, *configs.values()]
        members = [
            getattr(each, name) for each in modules for name in ("_modules", "_parameters", "_buffers")
        ]
        hooks = [getattr(each, name) for each in modules for name in HOOKS]
        hooks += [getattr(torch_module, f"_global{name}") for name in HOOKS]

        self._views = [each.values() for each in (*map(vars, owners), *members) if each]
        self._views += [each.values() if isinstance(each, dict) else each for each in containers]
        self._values = list(chain.from_iterable(self._views))
        self._modules, self._classes = modules, list(map(type, modules))
        self._sized = [*self._views, *hooks]
        self._tensors = [*tensors, *copied]
        self._versioned = [each for each in copied if not each.is_inference()]
        self._numbers = self._count()

    def _count(self) -> list[int]:
        versions = (each._version for each in self._versioned)
        return [*map(len, self._sized), *map(Tensor.data_ptr, self._tensors), *versions]

    def sees_change(self) -> bool:
        return (
            self._count() != self._numbers
            or list(map(type, self._modules)) != self._classes
            or any(map(operator.is_not, chain.from_iterable(self._views), self._values))
        )


class WeakGraphGuard:
    """As `GraphGuard`, for the time between calls: it keeps no module and no tensor alive."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules = list(map(weakref.ref, modules))
        self._numbers = self._measure(modules)
        # So that no other object gets the identity of one that was replaced.
        values = list(_attributes(modules))
        self._constants = [each for each in values if isinstance(each, _CONSTANTS)]
        self._weak = [weakref.ref(each) for each in values if hasattr(each, "__weakref__")]

    def unchanged_modules(self) -> list[nn.Module]:
        """Empty if anything has changed."""
        modules: Any = [each() for each in self._modules]
        is_alive = None not in modules and all(each() is not None for each in self._weak)
        return modules if is_alive and self._measure(modules) == self._numbers else []

    def _measure(self, modules: Sequence[nn.Module]) -> list[object]:
        tensors = _tensors(modules)
        hooks = [getattr(each, name) for each in modules for name in HOOKS]
        return [
            *map(id, _attributes(modules)),
            *map(id, map(type, modules)),
            *map(len, hooks),
            *map(Tensor.data_ptr, tensors),
            *map(Tensor.stride, tensors),
            *map(Tensor.size, tensors),
        ]


def _tensors(modules: Sequence[nn.Module]) -> list[Tensor]:
    return [each for module in modules for each in module._parameters.values() if each is not None]


def _attributes(modules: Sequence[nn.Module]) -> Iterator[object]:
    own = list(map(vars, modules))
    members = [each[name] for each in own for name in ("_modules", "_parameters")]
    processors = [vars(each["processor"]) for each in own if "processor" in each]
    return chain.from_iterable(map(dict.values, chain(own, members, processors)))
