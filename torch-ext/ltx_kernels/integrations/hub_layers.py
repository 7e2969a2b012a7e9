"""Sets aside the Hub layers that stand where a patch would go, and puts them back.

transformers 5.27 kernelizes every model that it loads. A Hub layer computes what its class does, so a patch
may stand in for it; left in place, it would keep norms and activations from being fused.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from types import MethodType

from torch import nn

from . import forwards

_LOADERS = ("kernels._internals.layer.layer", "kernels.layer.layer")  # in kernels 0.19 and 0.16
_ABSORBED = ("SiLU",)  # layers with no patch of their own, whose work their parent's patch does
_KEPT = "_set_aside_layer"
_ORIGIN = "_kernel_repo"  # kernels 0.19 drops it when it takes a layer away


def _is_hub_forward(module: nn.Module, forward: object) -> bool:
    if not isinstance(forward, MethodType) or forward.__self__ is not module:
        return False
    loaded = (getattr(sys.modules.get(name), "_CACHED_LAYER", {}) for name in _LOADERS)
    return any(layer.forward is forward.__func__ for layers in loaded for layer in layers.values())


def holds_forward(module: nn.Module) -> bool:
    return any(_is_hub_forward(module, value) for _, _, value in forwards.places(module))


def in_the_way(patched: Iterable[nn.Module]) -> list[nn.Module]:
    modules: list[nn.Module] = []
    for module in patched:
        absorbed = [each for each in module.children() if getattr(each, "kernel_layer_name", "") in _ABSORBED]
        modules += filter(holds_forward, (module, *absorbed))
    return modules


def set_aside(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        for holder, name, value in forwards.places(module):
            if _is_hub_forward(module, value):
                vars(module)[_KEPT] = value, vars(module).get(_ORIGIN)
                forwards.reset(module, holder, name)


def put_back(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        layer, origin = vars(module).pop(_KEPT, (None, None))
        if layer is not None and origin is vars(module).get(_ORIGIN):
            for holder, name in forwards.stock_places(module):
                setattr(holder, name, layer)
