"""RoPE's cosines and sines, always from the model's own rotary module."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

# The others, "dynamic" and "longrope", change their frequencies with the length and keep state.
FIXED_TYPES = ("default", "linear", "llama3", "proportional", "yarn")


class Rotary(NamedTuple):
    module: Any
    layer_types: tuple[str, ...]  # those with tables of their own; empty if all layers share theirs

    def is_fixed(self) -> bool:
        """Whether positions may be asked for ahead of their steps."""
        kind = self.module.rope_type
        return all(each in FIXED_TYPES for each in [kind[name] for name in self.layer_types] or [kind])

    def frequencies(self) -> list[Tensor]:
        return [getattr(self.module, f"{name}_inv_freq") for name in self.layer_types] or [
            self.module.inv_freq
        ]

    def fill(self, rows: Tensor, like: Tensor, position_ids: Tensor) -> None:
        """`rows` is `[steps, tables, 2, B, width]`; its first step is at the last of `position_ids`."""
        positions = position_ids[:, -1:].to(rows.device) + torch.arange(len(rows), device=rows.device)
        kinds: list[tuple[str, ...]] = [(name,) for name in self.layer_types]
        for own, kind in zip(rows.unbind(1), kinds or [()]):
            own.copy_(torch.stack(self.module(like, positions, *kind)).permute(2, 0, 1, 3))
