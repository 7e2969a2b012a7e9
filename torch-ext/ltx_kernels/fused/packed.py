"""A layer whose outputs are several projections side by side. Each group is a GEMM with its own epilogue."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from ..dispatch import rules
from ..ops.activations import SILU
from ..patching.guards import is_plain_tensor, runs_stock
from ..patching.pending import Activation, Pending, like, value
from .gemm import read, rows_of, supports
from .linear import joint_linear, linear
from .mlp import activation_of, glu, swiglu
from .qk_norm_rope import Rope, qk_norm_rope


class PendingOutputs(Pending):
    """`layer(x)`, of which any columns can be computed apart. It lets go of x as soon as it has run."""

    def __init__(self, owner: nn.Module, layer: Any, x: Activation) -> None:
        self.owner, self.layer = owner, layer
        self.x: Any = x
        self.shape, self.like = (*x.shape[:-1], layer.weight.shape[0]), like(x)

    def value(self) -> Tensor:
        if self.x is not None:
            self.like, self.x = value(linear(self.owner, self.layer, self.x)), None
        return self.like


def packed_linear(owner: nn.Module, layer: nn.Module, x: Activation) -> Activation:
    """For `packed_qkv` and `packed_glu`. PyTorch has no such epilogues, and so keeps its one GEMM."""
    found = read(layer, x)
    if (
        found is not None
        and rules.takes_our_gemm(like(x), rows_of(x), found.weight.shape[0], saves_launches=True)
        and supports(like(x), [found])
    ):
        return PendingOutputs(owner, found, x)
    return value(linear(owner, layer, x))


def packed_qkv(
    outputs: Activation, width: int, norms: list[nn.Module], head_dim: int, rope: Rope | None
) -> tuple[Tensor, Tensor, Tensor, Activation]:
    """The first three runs of `width` columns as `[B, S, H, D]` q, k and v; then the other columns."""
    widths = [width, width, width, outputs.shape[-1] - 3 * width]
    rest: Activation
    if isinstance(outputs, PendingOutputs) and outputs.x is not None:
        *layers, last = outputs.layer.split(widths)
        parts = joint_linear(outputs.owner, layers, outputs.x)
        rest = PendingOutputs(outputs.owner, last, outputs.x)
    else:
        *parts, rest = value(outputs).split(widths, dim=-1)
    query, key, values = [each.unflatten(2, (-1, head_dim)) for each in parts]
    return *qk_norm_rope(norms, query, key, rope), values, rest


def packed_glu(function: nn.Module, outputs: Activation) -> Activation:
    """`function` of the first half of the columns, times the second half."""
    half, is_odd = divmod(outputs.shape[-1], 2)
    is_swiglu = runs_stock(function) and activation_of(function) == SILU and not is_odd
    if is_swiglu and isinstance(outputs, PendingOutputs) and outputs.x is not None:
        gate, up = outputs.layer.split([half, half])
        return glu(outputs.owner, gate, up, function, outputs.x)
    both = value(outputs)
    gates, ups = both[..., :half], both[..., half:]
    return swiglu(gates, ups) if is_swiglu and is_plain_tensor(both) else function(gates) * ups
