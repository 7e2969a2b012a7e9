from __future__ import annotations

from typing import NamedTuple

from .forwards import Patch


class Family(NamedTuple):
    """Patches by the qualified name of the class that they mirror."""

    own: dict[str, type[Patch]]
    # Classes that other models use too; they are patched only inside a module of the family's own.
    borrowed: dict[str, type[Patch]]
