"""What `patch` did, as data and as a small table."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple


class Entry(NamedTuple):
    name: str  # the module's path in the target
    kind: str  # its class
    detail: str  # what the patch does, or why there is none


@dataclass(frozen=True, repr=False)
class Report:
    backend: str  # "cuda" or "cpu": where the patched modules were when `patch` ran
    note: str
    patched: tuple[Entry, ...]
    skipped: tuple[Entry, ...]

    def __repr__(self) -> str:
        rows = [("module", "count", "state", "detail")]
        for state, entries in (("patched", self.patched), ("skipped", self.skipped)):
            counts = Counter((entry.kind, entry.detail) for entry in entries)
            rows += [(kind, str(count), state, detail) for (kind, detail), count in counts.items()]
        width = max(len(row[0]) for row in rows)
        table = [
            f"  {kind:<{width}}  {count:>5}  {state:<7}  {detail}" for kind, count, state, detail in rows
        ]
        headline = (
            f"ltx-kernels: {len(self.patched)} modules patched, {len(self.skipped)} skipped.\n{self.note}"
        )
        return "\n".join([headline, *table] if len(rows) > 1 else [headline])
