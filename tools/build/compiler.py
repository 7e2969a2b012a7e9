"""Runs the compilers in parallel, through a cache of objects, and links the result."""

import contextlib
import os
import re
import shlex
import subprocess
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

from . import flags
from .errors import BuildError
from .plan import Unit, VariantPlan
from .sources import write_files
from .toolchain import Toolchain

_KEEP_UNUSED_SECONDS = 7 * 24 * 3600
_LONGEST_SILENCE_SECONDS = 15
_MOST_NVCC_THREADS = 4
# Numbered notes, such as "(C7510) Potential Performance Loss", are as good as warnings and stay.
_PTXAS_STATISTICS = re.compile(r"^(ptxas info\s*: (?!\(C\d+\))|\s+\d+ bytes stack frame).*\n?", re.MULTILINE)


@dataclass(frozen=True)
class Compiler:
    """An object is named by its unit's fingerprint and appears by a rename, so builds need no lock."""

    toolchain: Toolchain
    cache: Path
    jobs: int
    verbose: bool

    def compile(self, units: Sequence[Unit]) -> None:
        self.cache.mkdir(parents=True, exist_ok=True)
        missing = []
        for unit in units:
            if not self._reuse(unit):
                missing.append(unit)
            elif self.verbose and unit.is_cuda:
                self._report(f"[cached] {unit.source}", unit)
        # The slowest go first, so that no core is left alone with one at the end.
        missing.sort(key=lambda unit: (unit.is_cuda, sum(map(len, unit.inputs.values()))), reverse=True)
        if missing:
            print(f"Compiling {len(missing)} of {len(units)} files, {self.jobs} at a time", flush=True)

        pool = ThreadPoolExecutor(self.jobs)
        try:
            self._follow({pool.submit(self._compile_unit, unit): unit for unit in missing})
        finally:
            # An error shows at once, while the compilers still running finish into the cache.
            pool.shutdown(wait=False, cancel_futures=True)
        self._drop_unused_objects()

    def link(self, plan: VariantPlan) -> bytes:
        cxx, cuda = self.toolchain.host.path, self.toolchain.cuda
        with tempfile.TemporaryDirectory(prefix="link-") as folder:
            # The binary only has to name libtorch.so, which `import torch` has loaded by then.
            _run(
                [cxx, "-shared", "-Wl,-soname,libtorch.so", "-xc++", os.devnull, "-o", "libtorch.so"], folder
            )
            objects = [str(self._object(unit)) for unit in plan.units]
            search = [f"-L{path}" for path in (".", *(cuda.library_dirs if cuda else ()))]
            _run([cxx, *objects, *search, *flags.link_flags(plan.backend), "-o", "extension.so"], folder)
            return Path(folder, "extension.so").read_bytes()

    def _follow(self, pending: dict[Future[float], Unit]) -> None:
        total = len(pending)
        while pending:
            finished, _ = wait(pending, timeout=_LONGEST_SILENCE_SECONDS, return_when=FIRST_COMPLETED)
            if not finished:
                running = [unit.source for future, unit in pending.items() if future.running()]
                print(f"  still compiling {', '.join(running)}", flush=True)
            for future in finished:
                unit, seconds = pending.pop(future), future.result()
                count = f"[{total - len(pending)}/{total}]"
                self._report(f"{count} {unit.backend} {unit.source} ({seconds:.1f} s)", unit)

    def _compile_unit(self, unit: Unit) -> float:
        start = time.monotonic()
        # The compiler sees a copy of the unit's inputs alone: as under Nix, no unlisted file is in reach.
        with tempfile.TemporaryDirectory(prefix="compile-", dir=self.cache) as folder:
            write_files(Path(folder), unit.inputs)
            log = _run([*self._command(unit), "-c", unit.source, "-o", "unit.o"], folder, self.verbose)
            Path(folder, "unit.log").write_text(log, encoding="utf-8")
            Path(folder, "unit.log").replace(self._log(unit))
            Path(folder, "unit.o").replace(self._object(unit))
        return time.monotonic() - start

    def _command(self, unit: Unit) -> list[str]:
        host, cuda = self.toolchain.host, self.toolchain.cuda
        command = [host.path]
        if unit.is_cuda and cuda:
            threads = min(self.jobs, _MOST_NVCC_THREADS)
            # ptxas always reports, so that --verbose needs no recompile.
            command = [str(cuda.nvcc), f"-ccbin={host.path}", f"--threads={threads}", "-Xptxas=-v"]
        return [*command, *unit.flags, *flags.system_include_flags(self.toolchain, unit.backend)]

    def _report(self, heading: str, unit: Unit) -> None:
        log = self._log(unit).read_text(encoding="utf-8")
        print(heading, log if self.verbose else _PTXAS_STATISTICS.sub("", log), sep="\n", end="", flush=True)

    def _object(self, unit: Unit) -> Path:
        return self.cache / f"{Path(unit.source).name}-{unit.fingerprint[:24]}.o"

    def _log(self, unit: Unit) -> Path:
        return self._object(unit).with_suffix(".log")

    def _reuse(self, unit: Unit) -> bool:
        try:
            os.utime(self._object(unit))
            os.utime(self._log(unit))
        except FileNotFoundError:
            return False
        return True

    def _drop_unused_objects(self) -> None:
        oldest = time.time() - _KEEP_UNUSED_SECONDS
        for path in (*self.cache.glob("*.o"), *self.cache.glob("*.log")):
            with contextlib.suppress(FileNotFoundError):  # Another build may be doing the same.
                if path.stat().st_mtime < oldest:
                    path.unlink()


def _run(command: list[str], folder: str, verbose: bool = False) -> str:
    result = subprocess.run(
        command,
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        check=False,
    )
    if result.returncode != 0:
        output = result.stdout if verbose else _PTXAS_STATISTICS.sub("", result.stdout)
        raise BuildError(f"this command failed:\n{shlex.join(command)}\n\n{output}")
    return result.stdout
