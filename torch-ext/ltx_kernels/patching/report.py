"""What `patch` did, as data and as a small table."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from .counting import Counts, counting


class Entry(NamedTuple):
    name: str  # the module's path in the target
    kind: str  # its class
    detail: str  # what the patch does, or why there is none


def describe(entry: Entry) -> str:
    return f"{entry.name} ({entry.kind})" if entry.name else entry.kind


@dataclass
class Generation:
    """How a model's latest `generate()` call decoded; before the first, what `patch` foresaw."""

    name: str  # the model's path in the target
    reason: str | None = None  # why steps took the ordinary path
    fused_steps: int | None = None  # steps on the fast path; None before the first call
    replayed_steps: int = 0  # those of them that were one CUDA graph

    def __str__(self) -> str:
        call = f"{self.name}.generate()".lstrip(".")
        ordinary = f"the ordinary path: {self.reason}"
        if self.fused_steps is None:
            return f"{call} will take {ordinary if self.reason else 'the fast path'}."
        if self.reason and not self.fused_steps:
            return f"The latest {call} took {ordinary}."
        fast = f"the fast path for {self.fused_steps} steps, {self.replayed_steps} of them as a CUDA graph"
        return f"The latest {call} took {fast}" + (f", then {ordinary}." if self.reason else ".")


@dataclass(frozen=True, repr=False)
class Report:
    backend: str  # "cuda" or "cpu": where the patched modules were when `patch` ran
    note: str
    patched: tuple[Entry, ...]
    skipped: tuple[Entry, ...]
    generation: tuple[Generation, ...] = field(default=(), compare=False)  # each call updates its model's
    models: tuple[Entry, ...] = ()  # the main ones, and what each gets
    counts: Counts | None = field(default=None, compare=False)  # of the latest `counting` block

    @contextmanager
    def counting(self) -> Iterator[Counts]:
        """Counts the kernels and fallbacks of what this thread runs in the block, which it slows down."""
        with counting() as counts:
            object.__setattr__(self, "counts", counts)
            yield counts

    def __repr__(self) -> str:
        rows = [("module", "count", "state", "detail")]
        for state, entries in (("patched", self.patched), ("skipped", self.skipped)):
            counts = Counter((entry.kind, entry.detail) for entry in entries)
            rows += [(kind, str(count), state, detail) for (kind, detail), count in counts.items()]
        width = max(len(row[0]) for row in rows)
        table = [
            f"  {kind:<{width}}  {count:>5}  {state:<7}  {detail}" for kind, count, state, detail in rows
        ]
        models = "".join(f"{describe(model)} {model.detail}.\n" for model in self.models)
        totals = f"{len(self.patched)} modules patched, {len(self.skipped)} skipped."
        headline = f"ltx-kernels: {models}{totals}\n{self.note}"
        runs = [*self.generation, *([self.counts] if self.counts else [])]
        return "\n".join([headline, *(table if len(rows) > 1 else ()), *map(str, runs)])
