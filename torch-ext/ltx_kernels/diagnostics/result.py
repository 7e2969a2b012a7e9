"""What `selftest` found, as a table and as a choice of paths."""

from __future__ import annotations

import statistics
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._ops import ops
from ..dispatch import paths

PASSED, FAILED = "passed", "FAILED"
NOT_RUN = "not run"  # through no fault of the kernel's
SKIPPED = "skipped"  # there was no need to run it
MIN_SPEED = 0.95  # of any one probe of a path that wins


class Origin(NamedTuple):
    """What a result is valid for."""

    build: str
    device: torch.device
    card: str = ""
    uuid: str = ""

    @classmethod
    def of(cls, device: torch.device) -> Origin:
        build = ops.name
        if device.type != "cuda" or device.index >= torch.cuda.device_count():
            return cls(build, device)
        card = torch.cuda.get_device_properties(device)
        return cls(build, device, f"{card.name}, sm_{card.major}{card.minor}", str(card.uuid))

    def __str__(self) -> str:
        return f"{self.device} ({self.card})" if self.card else "the CPU"


class Outcome(NamedTuple):
    path: str
    probe: str
    state: str
    detail: str = ""
    errors: tuple[float, float] | None = None  # ours and PyTorch's, relative, in L2
    seconds: tuple[float, float] | None = None  # ours and PyTorch's

    @property
    def speed(self) -> float | None:
        return None if self.seconds is None else self.seconds[1] / self.seconds[0]

    def cells(self) -> list[str]:
        cells = [self.path, self.probe, self.state, *(f"{each:.1e}" for each in self.errors or ())]
        if self.seconds is not None:
            cells += [*(f"{each * 1e6:.0f}" for each in self.seconds), f"{self.speed:.2f}x"]
        return cells


@dataclass(frozen=True, repr=False)
class Selftest:
    origin: Origin
    versions: dict[str, str]
    outcomes: tuple[Outcome, ...]

    @property
    def passed(self) -> bool:
        """Whether every probe that suits the device ran, and was right."""
        return not self._paths_with(FAILED) and not self._paths_with(NOT_RUN)

    @property
    def verdicts(self) -> dict[str, bool]:
        """Whether to take each path about which the result has something to say."""
        if self.origin.device.type != "cuda":
            return {}
        verdicts = {}
        for path in paths.PROVEN_ON:
            speeds = [each.speed for each in self.outcomes if each.path == path and each.speed]
            wins = bool(speeds) and statistics.geometric_mean(speeds) > 1 and min(speeds) >= MIN_SPEED
            if speeds and not (wins and path in self._paths_with(NOT_RUN)):
                verdicts[path] = wins
        return {**verdicts, **dict.fromkeys(self._paths_with(FAILED), False)}

    def apply(self) -> None:
        """Switches paths as `patch(..., paths=self)` does, for users of the bare ops."""
        choose_from(self, [])
        if failed := self._paths_with(FAILED):
            warnings.warn(
                f"{', '.join(failed)} FAILED on {self.origin}. Ops that you call directly may still run "
                "those kernels, and so may a model that is patched already, until you patch it again",
                stacklevel=2,
            )

    def _paths_with(self, state: str) -> list[str]:
        return list(dict.fromkeys(each.path for each in self.outcomes if each.state == state))

    def _table(self) -> Iterator[str]:
        header = ["path", "probe", "state", "error", "PyTorch's", "us", "PyTorch's", "speed"]
        rows = [each.cells() for each in self.outcomes]
        rows.insert(0, header[: max(map(len, rows))])
        widths = [max(len(row[i]) for row in rows if i < len(row)) for i in range(len(rows[0]))]
        for row, detail in zip(rows, ["", *(each.detail for each in self.outcomes)]):
            cells = [f"{cell:{'<' if i < 3 else '>'}{widths[i]}}" for i, cell in enumerate(row)]
            yield "  ".join(["", *cells, detail]).rstrip()

    def _summary(self) -> Iterator[str]:
        for state, title in ((FAILED, "FAILED"), (NOT_RUN, "Not fully tested")):
            if names := self._paths_with(state):
                yield f"{title}: {', '.join(names)}."
        if self.passed:
            yield "Every path passed."
        if self.origin.device.type == "cuda":
            yield f"As paths=, this switches {paths.describe_switches(self.verdicts)}."
        else:
            yield "No GPU was used: this checks only that the package loads, and its CPU references."
            yield "It says nothing of the CUDA kernels or of speed, and switches nothing."

    def __repr__(self) -> str:
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        headline = f"ltx-kernels selftest on {self.origin}, build {self.origin.build}"
        return "\n".join([headline, versions, *self._table(), *self._summary()])


def choose_from(result: object, gpus: list[torch.device]) -> None:
    """Applies `patch`'s `paths`, for a target whose weights are on `gpus`."""
    if not isinstance(result, Selftest):
        raise TypeError(f"paths must be a result of this package's selftest(), got {type(result).__name__}")
    origin = result.origin
    if origin != Origin.of(origin.device):
        raise ValueError(
            f"paths comes from another card or build: {origin}, {origin.build}; run selftest() here"
        )
    if gpus and origin.device not in gpus:
        raise ValueError(
            f'paths comes from {origin}, but the target is on {gpus[0]}; run selftest("{gpus[0]}")'
        )
    if origin.device.type == "cuda":
        paths.choose(origin.device, result.verdicts)
