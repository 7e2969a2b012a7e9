"""What runs on the GPU. As a module, it launches one config once, for the profiler."""

from __future__ import annotations

import functools
import math
import pickle
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from ..timing import graph_timer, input_sets, sample
from .configs import open_library
from .subject import Subject

CUTILE = Path("cutile")  # in place of a config's library


def _contender(subject: Subject, library: Path) -> Callable[..., Tensor]:
    return subject.cutile if library == CUTILE else functools.partial(subject.ours, open_library(library))


def warm_up(subject: Subject) -> None:
    """The peer's first call may take longer than a hung kernel is allowed."""
    inputs = subject.inputs()
    subject.fault(subject.peer(*inputs), *inputs)


def check(subject: Subject, library: Path) -> str | None:
    inputs = subject.inputs()
    subject.peer(*inputs).fill_(math.nan)  # the output is likely to get this block
    return subject.fault(_contender(subject, library)(*inputs), *inputs)


def time_all(subject: Subject, libraries: dict[str, Path], rounds: int) -> dict[str, tuple[float, float]]:
    sets = input_sets(subject.inputs, subject.bytes, "cuda")
    calls: dict[str, Callable[..., object]] = {"peer": subject.peer}
    for name, library in libraries.items():
        calls[name] = _contender(subject, library)
    timers = {name: graph_timer(call, sets, "cuda") for name, call in calls.items()}
    return sample(timers, rounds)


if __name__ == "__main__":
    profiled, path = pickle.loads(bytes.fromhex(sys.argv[1]))
    arguments = profiled.inputs()
    torch.cuda.profiler.start()
    profiled.ours(open_library(path), *arguments)
    torch.cuda.synchronize()
