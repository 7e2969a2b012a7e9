from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from .forwards import Patch


class Family(NamedTuple):
    """Patches by the qualified name of the class that they mirror."""

    own: Mapping[str, type[Patch] | None]  # None marks a model whose own forward is left alone
    # Classes that other models use too; they are patched only inside a module of the family's own.
    borrowed: dict[str, type[Patch]]
