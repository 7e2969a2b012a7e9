"""Notices that a streamer, a processor or another thread has changed the model during a call."""

from __future__ import annotations

import operator
from itertools import chain

from torch import Tensor
from torch.nn.modules import module as torch_module

from . import rotations
from .weights import Weights

HOOKS = ("_forward_hooks", "_forward_pre_hooks")


class Watch:
    """It looks at every token, so it compares identities and leaves the loops to C."""

    def __init__(self, weights: Weights) -> None:
        is_fixed = rotations.is_fixed(weights.rotary)
        # A rotary module with state is called at every step, and may do as it likes.
        modules = [each for each in weights.modules if is_fixed or each is not weights.rotary]
        configs = {id(each.config): each.config for each in modules if "config" in vars(each)}
        owners = [*modules, *set(map(type, modules)), *configs.values()]
        members = [
            getattr(each, name) for each in modules for name in ("_modules", "_parameters", "_buffers")
        ]
        hooks = [getattr(each, name) for each in modules for name in HOOKS]
        hooks += [getattr(torch_module, f"_global{name}") for name in HOOKS]

        self._views = [each.values() for each in (*map(vars, owners), *members) if each]
        self._values = list(chain.from_iterable(self._views))
        self._sized = [*self._views, *hooks]
        frequencies = [weights.rotary.inv_freq] if is_fixed else []
        self._tensors = weights.parameters + frequencies
        # A step reads parameters where they lie, but frequencies through a table that was made from them.
        self._versioned = [each for each in frequencies if not each.is_inference()]
        self._numbers = self._count()

    def _count(self) -> list[int]:
        versions = (each._version for each in self._versioned)
        return [*map(len, self._sized), *map(Tensor.data_ptr, self._tensors), *versions]

    def sees_change(self) -> bool:
        return self._count() != self._numbers or any(
            map(operator.is_not, chain.from_iterable(self._views), self._values)
        )
