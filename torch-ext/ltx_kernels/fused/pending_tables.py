"""RoPE tables that repeat each value, held without the repeats. LTX's are as large as four activations."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import register_pytree_node

from ..patching.guards import bare_mark
from ..patching.pending import Pending
from ..patching.prepared import copies_of
from .qk_norm_rope import Rope, alternate, repeat_pairs, rope_of_alternates, rope_of_pairs


class PendingTables(Pending):
    """The stock cosines and sines, each `[batch, S, width]`, are made again only if other code wants them."""

    def __init__(self, halves: list[Tensor], batch: int) -> None:
        self.halves, self.batch = halves, batch
        self._tables: Any = None

    def value(self) -> Any:
        if self._tables is None:
            self._tables = tuple([repeat_pairs(each.expand(self.batch, -1, -1)) for each in self.halves])
        return self._tables

    def rope(self) -> Rope | None:
        if self._tables is not None:  # other code has seen them
            return rope_of_pairs(*self._tables)
        cos, sin = self.halves
        return Rope(cos.unsqueeze(2), sin.unsqueeze(2), 2 * cos.shape[-1], True)


# So that a graph finds its inputs.
register_pytree_node(
    PendingTables,
    lambda tables: (tables.halves, tables.batch),
    lambda halves, batch: PendingTables(list(halves), batch),
)


def without_repeats(tables: tuple[Tensor, ...]) -> PendingTables:
    return PendingTables([alternate(each, 0) for each in tables], len(tables[0]))


def rope_of_tables(tables: Any) -> Rope | None:
    return tables.rope() if isinstance(tables, PendingTables) else rope_of_pairs(*tables)


class PendingAlternates(Pending):
    """As `PendingTables`, for a module whose tables have been through `prepare_alternates`."""

    def __init__(self, halves: list[Tensor], module: nn.Module, x: Tensor) -> None:
        self._halves, self._module, self._x = halves, module, x
        self._tables: Any = None

    def value(self) -> Any:
        if self._tables is None:
            self._tables = self._module(self._x)
        return self._tables

    def rope(self, head_dim: int) -> Rope | None:
        cos, sin = self._halves
        if self._tables is not None or 2 * cos.shape[-1] != head_dim:
            return rope_of_alternates(self.value(), head_dim)
        return Rope(cos, sin, head_dim, True)


def alternates_of(module: nn.Module, x: Tensor) -> Any:
    """`module(x)`."""
    tables = module(x)
    halves = None if bare_mark(module) is None else copies_of(*tables)
    return tables if halves is None else PendingAlternates(halves, module, x)


def rope_of_pending_alternates(tables: Any, head_dim: int) -> Rope | None:
    is_pending = isinstance(tables, PendingAlternates)
    return tables.rope(head_dim) if is_pending else rope_of_alternates(tables, head_dim)
