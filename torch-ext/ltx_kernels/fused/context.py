"""Cross-attention's projections one by one, for queries that meet several contexts."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..patching.pending import Activation, value
from .attention import AttentionSpec
from .children import call
from .linear import joint_linear, linear


def project_heads(module: Any, spec: AttentionSpec, x: Activation, heads: int, count: int) -> list[Tensor]:
    """The queries, or with a `count` of two the keys and values, each `[B, S, H, D]`.

    The spec has a projection for each or one for all, and one norm, which spans the heads of the first.
    """
    layers = [module._modules[name] for name in spec.projections]
    if len(layers) == 1:
        first, *others = value(linear(module, layers[0], x)).chunk(count, dim=-1)
    else:
        first, *others = joint_linear(module, layers, x)
    first = value(call(module._modules[spec.norms[0]], first))
    return [each.unflatten(2, (heads, -1)) for each in (first, *others)]
