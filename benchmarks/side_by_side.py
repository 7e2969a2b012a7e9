"""Runs cases in worker processes. They compile side by side; then each has the GPU to itself."""

from __future__ import annotations

import contextlib
import itertools
import math
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection

import torch

from tools.local import load_kernels

from . import runner
from .case import Case, Result, Setting

Share = list[str]  # the cases of one process
Catalogue = Callable[[], list[Case]]  # a function, because cases cannot be pickled

EXIT_SECONDS = 10


def plan_waves(cases: Sequence[Case], jobs: int, free_gigabytes: float) -> list[list[Share]]:
    """A wave is up to `jobs` processes. The ops are the first; each model has a process, where it fits."""
    ops = [case.name for case in cases if not case.gigabytes]
    groups: list[list[Case]] = []
    for case in sorted((case for case in cases if case.gigabytes), key=lambda case: -case.gigabytes):
        for group in groups:
            if len(group) < jobs and sum(each.gigabytes for each in (*group, case)) <= free_gigabytes:
                group.append(case)
                break
        else:
            groups.append([case])
    waves = [[ops[job::jobs] for job in range(min(jobs, len(ops)))]] if ops else []
    return waves + [[[case.name] for case in group] for group in groups]


def run(
    cases: Sequence[Case], device: str, jobs: int, catalogue: Catalogue = runner.all_cases
) -> runner.Outcomes:
    free_gigabytes = torch.cuda.mem_get_info()[0] / 1e9 if device == "cuda" else math.inf
    crowded_out = []
    for wave in plan_waves(cases, jobs, free_gigabytes):
        for name, outcome in _run_wave(wave, device, catalogue):
            if wave != [[name]] and isinstance(outcome, str) and "out of memory" in outcome:
                crowded_out.append(name)
            else:
                yield name, outcome
    for name in crowded_out:
        yield from _run_wave([[name]], device, catalogue)


def _run_wave(wave: list[Share], device: str, catalogue: Catalogue) -> runner.Outcomes:
    with contextlib.ExitStack() as stack:
        pipes = [stack.enter_context(_worker(share, device, catalogue)) for share in wave]
        for pipe in pipes:
            with contextlib.suppress(EOFError, OSError):  # each of its cases says so below
                pipe.recv()
        # In the order of a run without workers: for a while after a large GEMM, the card is slower.
        for names in itertools.zip_longest(*wave):
            yield from ((name, _ask(pipe, name)) for name, pipe in zip(names, pipes, strict=True) if name)
        for pipe in pipes:
            pipe.close()  # all at once, so that the workers exit side by side


def _ask(pipe: Connection, name: str) -> Result | str:
    try:
        pipe.send(name)
        return pipe.recv()
    except (EOFError, OSError):
        return "its process crashed"


@contextlib.contextmanager
def _worker(share: Share, device: str, catalogue: Catalogue) -> Iterator[Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_work, args=(share, device, catalogue, theirs))
    process.start()
    theirs.close()
    try:
        yield ours
        process.join(EXIT_SECONDS)
    finally:
        process.kill()
        process.join()  # the next wave needs its memory


@torch.no_grad()
def _work(share: Share, device: str, catalogue: Catalogue, pipe: Connection) -> None:
    setting = Setting(load_kernels(), device)
    torch._dynamo.config.recompile_limit += len(share)
    cases = {case.name: case for case in catalogue()}
    prepared = {name: runner.prepare(cases[name], setting) for name in share}
    getattr(torch, device).synchronize()
    pipe.send("ready")
    with contextlib.suppress(EOFError):
        while True:
            pipe.send(runner.measure(prepared.pop(pipe.recv())))
