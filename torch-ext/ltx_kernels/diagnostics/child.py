"""A process that runs probes, so that a kernel which hangs or faults cannot take the caller with it."""

from __future__ import annotations

import contextlib
import importlib
import math
import signal
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection, Pipe
from typing import Any

import torch

from .result import Origin
from .trial import Trial, Wrong

STARTUP_SECONDS = 180  # importing torch from a cold network disk is slow
EXIT_SECONDS = 10
_ROOT = __name__.rsplit(".", 2)[0]

# multiprocessing would run the user's script again, and could not import what `get_kernel` has loaded.
_START = """
import sys
package, location, module, pipe, *sys.path[:] = sys.argv[1:]
import importlib.util
spec = importlib.util.spec_from_file_location(package, location)
sys.modules[package] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[package])
sys.modules[module].serve(int(pipe))
"""


class Lost(Exception):
    """A step gave no result. The child is of no more use: a CUDA context does not survive a fault."""


class OutOfMemory(Lost):
    pass


class Child:
    """It starts at the first `call`, and again after one has raised."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def call(self, seconds: float, step: str, *arguments: object) -> Any:
        """Runs a method of `_Steps` in the child."""
        try:
            if self._process is None:
                self._start()
            self._pipe.send((seconds, step, arguments))
            if not self._pipe.poll(seconds):
                raise Lost(f"no answer in {seconds:g} s")
            answer = self._pipe.recv()
            if isinstance(answer, Lost):
                raise answer
        except (EOFError, OSError) as error:
            answer = Lost(self._last_words() if self.is_running else str(error))
            self.close()
            raise answer from None
        except BaseException:
            self.close()
            raise
        return answer

    def close(self) -> None:
        if self._process is not None:
            process, self._process = self._process, None
            process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in the driver
                process.wait(EXIT_SECONDS)
            self._pipe.close()
            self._log.close()

    def _start(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._pipe, theirs = Pipe()
        with theirs:
            arguments = [_ROOT, sys.modules[_ROOT].__file__, __name__, theirs.fileno(), *sys.path]
            self._process = subprocess.Popen(
                [sys.executable or "python3", "-c", _START, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
            )

    def _last_words(self) -> str:
        assert self._process is not None
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_SECONDS)
        code = self._process.returncode or 0
        how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return ": ".join([f"crashed ({how})", *lines[-1:]])


class _Steps:
    def begin(self, table: str, origin: Origin) -> None:
        self._probes, self._device = importlib.import_module(table).PROBES, origin.device
        if Origin.of(self._device) != origin:
            raise Lost("a new process gets another GPU or another build than this one has")
        torch.set_grad_enabled(False)
        if self._device.type == "cuda":
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False  # for the oracles
            torch.cuda.set_device(self._device)
            torch.ones(1, device=self._device).item()

    def prepare(self, index: int) -> None:
        self._trial = Trial(self._probes[index], self._device)

    def run(self) -> object:
        return vars(self).pop("_trial").run()


def serve(descriptor: int) -> None:
    pipe, steps = Connection(descriptor), _Steps()
    while True:
        seconds, step, arguments = pipe.recv()
        signal.alarm(math.ceil(seconds) + EXIT_SECONDS)  # ends a hang even if the parent has been killed
        try:
            answer = getattr(steps, step)(*arguments)
        except (Lost, Wrong) as error:
            answer = Lost(str(error))
        except Exception as error:
            text = f"{type(error).__name__}: {error}".splitlines()[0]
            answer = OutOfMemory("out of memory") if "out of memory" in text else Lost(text)
        signal.alarm(0)
        pipe.send(answer)
