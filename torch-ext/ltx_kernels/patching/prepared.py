"""A stock RoPE table may carry a copy of itself as the kernels want it, made once a step.

Whatever makes a new tensor of the table, as context parallelism does, sheds the copy.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

_COPY = "prepared_for_rope"


def attach(table: Tensor, copy: Tensor) -> Tensor:
    setattr(table, _COPY, copy)
    return table


def copies_of(*tables: Tensor) -> list[Any] | None:
    """None unless each has one."""
    copies = [getattr(each, _COPY, None) for each in tables]
    return None if any(each is None for each in copies) else copies


def shed_copies(module: nn.Module, arguments: object) -> None:
    """The module's hooks may change a table in place. Those of FSDP and its kin do not."""
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    if not all(str(getattr(each, "__module__", "")).startswith("torch.distributed") for each in hooks):
        for each in tree_leaves(arguments):
            if isinstance(each, Tensor) and hasattr(each, _COPY):
                setattr(each, _COPY, None)
