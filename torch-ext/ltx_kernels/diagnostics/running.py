"""Takes the probes through child processes, and gathers their outcomes."""

from __future__ import annotations

import contextlib
import importlib.metadata
import platform
import re
from collections.abc import Iterator
from pathlib import Path

import torch

from ..dispatch import paths
from . import probes
from .child import STARTUP_SECONDS, Child, Lost, OutOfMemory
from .result import FAILED, NOT_RUN, PASSED, SKIPPED, Origin, Outcome, Selftest

TIMEOUT = 60
MAX_TIMEOUT = 86_400
LIBRARIES = ("kernels", "diffusers", "transformers")


def selftest(device: torch.device | str | int | None = None, *, timeout: float = TIMEOUT) -> Selftest:
    """Checks every kernel path on a GPU, by default the current one, and times it against PyTorch.

    Print the result, or give it to `patch(..., paths=)`. The kernels run in a child process; one that takes
    more than `timeout` seconds has failed. With no GPU, it checks the CPU references alone.
    """
    origin = Origin.of(_resolve(device))
    if isinstance(timeout, bool) or not isinstance(timeout, (int, float)) or not 0 < timeout <= MAX_TIMEOUT:
        raise ValueError(f"timeout must be a positive number of seconds, up to a day, got {timeout!r}")
    with contextlib.closing(Child()) as child:
        return Selftest(origin, _versions(), tuple(_outcomes(child, origin, timeout)))


def _resolve(wanted: torch.device | str | int | None) -> torch.device:
    if wanted is None:
        wanted = "cuda" if torch.cuda.is_available() else "cpu"
    count = torch.cuda.device_count()
    with contextlib.suppress(RuntimeError, TypeError):
        device = torch.device("cuda", wanted) if isinstance(wanted, int) else torch.device(wanted)
        if device.type == "cpu":
            return torch.device("cpu")
        if device.type == "cuda" and 0 <= (device.index or 0) < count:
            return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device
    raise ValueError(f'device must be "cpu" or one of the {count} GPUs that PyTorch sees, got {wanted!r}')


def _outcomes(child: Child, origin: Origin, timeout: float) -> Iterator[Outcome]:
    failed_paths, no_child = set(), None
    for index, probe in enumerate(probes.PROBES):
        outcome = Outcome(probe.path, probe.name, SKIPPED)
        if origin.device.type == "cuda" and probe.only_on not in (None, paths.major(origin.device)):
            yield outcome._replace(detail="not for this GPU")
        elif probe.path in failed_paths:
            yield outcome._replace(detail="its path has failed")
        elif no_child := no_child or _begin(child, origin):
            yield outcome._replace(state=NOT_RUN, detail=no_child)
        else:
            outcome = _run(child, index, outcome, timeout)
            if outcome.state == FAILED:
                failed_paths.add(probe.path)
            yield outcome


def _begin(child: Child, origin: Origin) -> str | None:
    """Why there is no child to run a probe in."""
    try:
        if not child.is_running:
            child.call(STARTUP_SECONDS, "begin", probes.__name__, origin)
    except Lost as error:
        return f"the child process did not start: {error}"
    return None


def _run(child: Child, index: int, outcome: Outcome, timeout: float) -> Outcome:
    try:
        child.call(max(timeout, STARTUP_SECONDS), "prepare", index)
    except Lost as error:
        return outcome._replace(state=NOT_RUN, detail=f"in PyTorch's part: {error}")
    try:
        errors, seconds = child.call(timeout, "run")
    except Lost as error:
        return outcome._replace(
            state=NOT_RUN if isinstance(error, OutOfMemory) else FAILED, detail=str(error)
        )
    return outcome._replace(state=PASSED, errors=errors, seconds=seconds)


def _versions() -> dict[str, str]:
    versions = {"torch": str(torch.__version__), "CUDA": torch.version.cuda or "none"}
    with contextlib.suppress(OSError):
        if driver := re.search(r"\d+\.[\d.]+", Path("/proc/driver/nvidia/version").read_text()):
            versions["driver"] = driver[0]
    for name in LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return {**versions, "Python": platform.python_version(), "on": platform.platform()}
