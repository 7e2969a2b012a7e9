"""RoPE's cosines and sines, always from the model's own rotary module."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

# The others, "dynamic" and "longrope", change their frequencies with the length and keep state.
FIXED_TYPES = ("default", "linear", "llama3", "proportional", "yarn")


def is_fixed(rotary: Any) -> bool:
    """Whether positions may be asked for ahead of their steps."""
    return rotary.rope_type in FIXED_TYPES


def fill(rows: Tensor, rotary: Any, position_ids: Tensor) -> None:
    """`rows` is `[steps, 2, B, head_dim]`; its first step is at the last of `position_ids`."""
    positions = position_ids[:, -1:].to(rows.device) + torch.arange(len(rows), device=rows.device)
    rows.copy_(torch.stack(rotary(rows, positions)).permute(2, 0, 1, 3))
