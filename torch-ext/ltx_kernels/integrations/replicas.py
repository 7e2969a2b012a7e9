"""`nn.DataParallel` copies a module's attributes, so a replica's patch would run the original's weights.

Replicas get no patches. Ones of their own would hold them in a cycle, and with them every step's copy of the
weights until the next garbage collection.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

from torch import nn

from . import generation
from .forwards import Patch

_METHOD = "_replicate_for_data_parallel"


class _StockReplicas:
    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self) -> nn.Module:
        replica = getattr(type(self.module), _METHOD)(self.module)
        attributes = vars(replica)
        del attributes[_METHOD]
        if isinstance(attributes.get("forward"), Patch):
            del attributes["forward"]
        if generation.is_installed(replica):
            del attributes["generate"]
        return replica

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.module, _METHOD)

    def __deepcopy__(self, memo: dict[int, Any]) -> _StockReplicas:
        return _StockReplicas(copy.deepcopy(self.module, memo))


def install(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        vars(module)[_METHOD] = _StockReplicas(module)


def remove(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        if isinstance(vars(module).get(_METHOD), _StockReplicas):
            del vars(module)[_METHOD]
