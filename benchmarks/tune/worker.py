"""Runs steps in a child process, so that a kernel that hangs or crashes costs only its own result."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

STARTUP_SECONDS = 120


class StepError(Exception):
    pass


def _serve(pipe: Connection) -> None:
    while True:
        step, arguments = pipe.recv()
        pipe.send(None)  # the step's imports are done
        try:
            pipe.send((step(*arguments), None))
        except Exception as error:
            pipe.send((None, f"{type(error).__name__}: {error}".splitlines()[0]))


class Worker:
    def __init__(self) -> None:
        self._child: tuple[BaseProcess, Connection] | None = None

    def call(self, seconds: float, step: Callable[..., Any], *arguments: Any) -> Any:
        """After a failure the next call gets a new process: a CUDA context does not survive a fault."""
        if self._child is None:
            context = multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            self._child = context.Process(target=_serve, args=(theirs,), daemon=True), ours
            self._child[0].start()
            theirs.close()
        pipe = self._child[1]
        try:
            pipe.send((step, arguments))
            if pipe.poll(STARTUP_SECONDS):
                pipe.recv()
            result, error = pipe.recv() if pipe.poll(seconds) else (None, f"hung for {seconds:g} s")
        except (EOFError, OSError):
            result, error = None, "crashed"
        if error is not None:
            self.close()
            raise StepError(error)
        return result

    def close(self) -> None:
        if self._child is not None:
            self._child[0].kill()
            self._child[0].join()
            self._child = None
