"""RoPE tables that repeat each value, held without the repeats. LTX's are as large as four activations."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.utils._pytree import register_pytree_node

from ..patching.pending import Pending
from .qk_norm_rope import PREPARED, Rope, rope_of_pairs


class PendingTables(Pending):
    """The stock cosines and sines, each `[batch, S, width]`, are made again only if other code wants them."""

    def __init__(self, halves: list[Tensor], batch: int) -> None:
        self.halves, self.batch = halves, batch
        self._tables: Any = None

    def value(self) -> Any:
        if self._tables is None:
            self._tables = tuple([self._repeated(each) for each in self.halves])
        return self._tables

    def _repeated(self, half: Tensor) -> Tensor:
        table = half.repeat_interleave(2, dim=-1).expand(self.batch, -1, -1)
        setattr(table, PREPARED, half)
        return table


# So that a graph finds its inputs.
register_pytree_node(
    PendingTables,
    lambda tables: (tables.halves, tables.batch),
    lambda halves, batch: PendingTables(list(halves), batch),
)


def without_repeats(tables: Any) -> Any:
    """For tables that have been through `prepare_pairs`; any others stay as they are."""
    if not all(hasattr(each, PREPARED) for each in tables):
        return tables
    return PendingTables([getattr(each, PREPARED) for each in tables], len(tables[0]))


def rope_of_tables(tables: Any) -> Rope | None:
    if not isinstance(tables, PendingTables):
        return rope_of_pairs(*tables)
    cos, sin = tables.halves
    return Rope(cos.unsqueeze(2), sin.unsqueeze(2), 2 * cos.shape[-1], True)
