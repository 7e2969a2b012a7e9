"""Notices that the modules behind a graph have changed: their attributes, hooks, code or tensors' places."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from itertools import chain

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

HOOKS = ("_forward_hooks", "_forward_pre_hooks")


class Watch:
    """It looks at every step, so it compares identities and leaves the loops to C."""

    def __init__(
        self,
        modules: Sequence[nn.Module],
        tensors: Sequence[Tensor],
        copied: Sequence[Tensor] = (),
        others: Sequence[object] = (),
    ) -> None:
        """The `copied` tensors must keep their values too, and `others` their attributes."""
        configs = {id(each.config): each.config for each in modules if "config" in vars(each)}
        objects = [*modules, *others]
        owners = [*objects, *set(map(type, objects)), *configs.values()]
        members = [
            getattr(each, name) for each in modules for name in ("_modules", "_parameters", "_buffers")
        ]
        hooks = [getattr(each, name) for each in modules for name in HOOKS]
        hooks += [getattr(torch_module, f"_global{name}") for name in HOOKS]

        self._views = [each.values() for each in (*map(vars, owners), *members) if each]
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
