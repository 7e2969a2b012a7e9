"""Runs cases in worker processes. They compile side by side; then each has the GPU to itself."""

from __future__ import annotations

import contextlib
import multiprocessing
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection

import torch

from tools.local import load_kernels

from . import attention, backward, channels, families, fp8, generation, linear, models, pipeline, qr, rows
from .case import Case, Result, Setting

Outcome = tuple[str, Result | str]  # a case's name, and its result or its error


def all_cases() -> list[Case]:
    groups = (rows, backward, channels, attention, linear, qr, fp8, models, pipeline, generation, families)
    return [case for group in groups for case in group.cases()]


def _prepare(case: Case, setting: Setting) -> Callable[[], Result] | str:
    try:
        return case.prepare(setting)
    except Exception:
        return traceback.format_exc()
    finally:
        torch.cuda.empty_cache()


def _measure(prepared: Callable[[], Result] | str) -> Result | str:
    try:
        return prepared if isinstance(prepared, str) else prepared()
    except Exception:
        return traceback.format_exc()
    finally:
        torch.cuda.empty_cache()


@torch.no_grad()
def run_in_turn(cases: Sequence[Case], device: str) -> Iterator[Outcome]:
    setting = Setting(load_kernels(), device)
    for case in cases:
        torch.compiler.reset()
        yield case.name, _measure(_prepare(case, setting))


@torch.no_grad()
def _work(names: list[str], device: str, pipe: Connection) -> None:
    setting = Setting(load_kernels(), device)
    torch._dynamo.config.recompile_limit += len(names)
    cases = {case.name: case for case in all_cases()}
    prepared = {name: _prepare(cases[name], setting) for name in names}
    getattr(torch, device).synchronize()
    pipe.send("ready")
    while name := pipe.recv():
        pipe.send(_measure(prepared.pop(name)))


@contextlib.contextmanager
def prepared_together(cases: Sequence[Case], device: str, jobs: int) -> Iterator[Iterator[Outcome]]:
    """Every model gets a process, and the ops share `jobs` more. All the models are in memory at once."""
    light = [case.name for case in cases if not case.heavy]
    shares = [[case.name] for case in cases if case.heavy] + [light[job::jobs] for job in range(jobs)]
    context = multiprocessing.get_context("spawn")
    workers, pipes = [], {}
    try:
        for names in filter(None, shares):
            ours, theirs = context.Pipe()
            workers.append((context.Process(target=_work, args=(names, device, theirs)), ours))
            workers[-1][0].start()
            theirs.close()
            pipes.update(dict.fromkeys(names, ours))
        for _, pipe in workers:
            pipe.recv()

        def outcomes() -> Iterator[Outcome]:
            for case in cases:
                pipes[case.name].send(case.name)
                yield case.name, pipes[case.name].recv()

        yield outcomes()
    finally:
        for process, _ in workers:
            process.terminate()
