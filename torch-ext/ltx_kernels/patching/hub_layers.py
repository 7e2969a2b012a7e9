"""A Hub layer computes what its class does, so a patch that fuses a child may stand in for one.

transformers 5.27 kernelizes every model that it loads, and again whenever `train()` or `eval()` changes it.
"""

from __future__ import annotations

import sys
from types import MethodType

from torch import nn

_LOADERS = ("kernels._internals.layer.layer", "kernels.layer.layer")  # in kernels 0.19 and 0.16


def is_hub_forward(module: nn.Module, forward: object) -> bool:
    if not isinstance(forward, MethodType) or forward.__self__ is not module:
        return False
    loaded = (getattr(sys.modules.get(name), "_CACHED_LAYER", {}) for name in _LOADERS)
    return any(layer.forward is forward.__func__ for layers in loaded for layer in layers.values())
