"""The rotary tables."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ...ops.checks import can_broadcast
from ..forwards import Patch
from ..plain import are_beside, has_hooks


class RotaryTables(Patch):
    """The stock tables, with a copy that has one value a pair riding on each.

    Whatever makes new tensors of them, as context parallelism does, sheds the copy.
    """

    summary = "tables without duplicates"
    signatures = ("hidden_states num_frames height width rope_interpolation_scale video_coords",)
    reads = "dim theta base_num_frames base_height base_width"

    def __call__(
        self,
        hidden_states: Tensor,
        num_frames: int | None = None,
        height: int | None = None,
        width: int | None = None,
        rope_interpolation_scale: Any = None,
        video_coords: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        geometry = (num_frames, height, width, rope_interpolation_scale, video_coords)
        if has_hooks(self.module) or self.module.dim % 2:  # a hook could change the tables in place
            return self.stock(hidden_states, *geometry)
        scales = () if rope_interpolation_scale is None else rope_interpolation_scale
        shared = video_coords is None and not any(isinstance(each, Tensor) and each.dim() for each in scales)
        tables = []
        for table in self.stock(hidden_states[:1] if shared else hidden_states, *geometry):
            full = table.expand(hidden_states.shape[0], -1, -1) if shared else table
            tables.append(with_pairs(full, table[..., ::2].contiguous()))
        return tuple(tables)


def with_pairs(table: Any, one_per_pair: Tensor) -> Tensor:
    table.one_per_pair = one_per_pair
    return table


def tables_for(query: Tensor, tables: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor] | None:
    """As the rotary ops take them, if they can."""
    cos, sin = tables
    fits = cos.dim() == 3 and cos.shape == sin.shape and cos.shape[-1] == query.shape[-1]
    if not (fits and are_beside(query, cos, sin) and can_broadcast(cos.shape, query.shape)):
        return None
    compact_cos, compact_sin = getattr(cos, "one_per_pair", None), getattr(sin, "one_per_pair", None)
    if compact_cos is not None and compact_sin is not None:
        cos, sin = compact_cos, compact_sin
    return cos[:, :, None], sin[:, :, None]
