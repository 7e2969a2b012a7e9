"""Writes the plans as a ninja file, and runs ninja on a copy of the sources."""

import os
import re
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

import ninja

from .errors import BuildError
from .plan import Plan, Unit
from .sources import Sources, locked, read_files, write_files

_MOST_NVCC_THREADS = 4
_STUB = "../libtorch.so"  # A binary only has to name this library, which `import torch` has loaded by then.

# ptxas always reports, into a log, so that --verbose needs no recompile. Its numbered notes, such as
# "(C7510) Potential Performance Loss", are as good as warnings and are shown.
# There is no `deps = gcc`: ninja would forget the headers of the archs that this file leaves out.
_RULES = """\
builddir = ..
rule cxx
  command = $tool -MMD -MF $out.d -c $in -o $out
  depfile = $out.d
rule nvcc
  command = $tool -MMD -MF $out.d -c $in -o $out -Xptxas=-v --threads=$$NVCC_THREADS >$out.log 2>&1; $
    status=$$?; sed -E '/^ptxas info *: [^(]|bytes stack frame/d' $out.log; exit $$status
  depfile = $out.d
rule link
  command = $tool -L.. -o $out
"""


def build(folder: Path, sources: Sources, plans: Sequence[Plan], jobs: int, verbose: bool) -> list[bytes]:
    """Returns each plan's binary."""
    copy = folder / "src"
    units = [unit for plan in plans for unit in plan.units]
    with locked(folder):
        _mirror(sources.native | sources.unlisted, copy)
        (folder / "build.ninja").write_text(_ninja_file(plans), encoding="utf-8")
        command = [os.path.join(ninja.BIN_DIR, "ninja"), "-f", "../build.ninja", f"-j{jobs}"]
        threads = {"NVCC_THREADS": str(min(jobs, _MOST_NVCC_THREADS))}
        if subprocess.call(command, cwd=copy, env=os.environ | threads) != 0:
            raise BuildError("ninja failed")
        for unit in units:
            if unlisted := _headers_of(unit, copy) & sources.unlisted.keys():
                raise BuildError(f"{unit.source} includes {min(unlisted)}, which build.toml does not list")
            if verbose and unit.source.endswith(".cu"):
                print(unit.source, (copy / f"{unit.object}.log").read_text(errors="replace"), sep="\n")
        return [(folder / f"{plan.backend}.so").read_bytes() for plan in plans]


def _mirror(files: Mapping[str, bytes], folder: Path) -> None:
    """Writes only what differs, so that ninja's timestamps follow contents, in any checkout or sdist."""
    present = read_files(folder, folder.rglob("*"))
    for name in present.keys() - files.keys():
        (folder / name).unlink()
    write_files(folder, {name: text for name, text in files.items() if present.get(name) != text})


def _ninja_file(plans: Sequence[Plan]) -> str:
    stub = [plans[0].linker[0], "-shared", "-Wl,-soname,libtorch.so", "-xc++", os.devnull]
    edges = [_edge(_STUB, "link", [], stub, "link libtorch.so")]
    for plan in plans:
        # The slowest go first, so that no core is left alone with one at the end.
        for unit in sorted(plan.units, key=lambda unit: not unit.source.endswith(".cu")):
            rule = "nvcc" if unit.source.endswith(".cu") else "cxx"
            edges.append(
                _edge(unit.object, rule, [unit.source], unit.command, f"{plan.backend} {unit.source}")
            )
        objects = [unit.object for unit in plan.units]
        link = [*plan.linker, *objects, *plan.link_flags]
        edges.append(_edge(f"../{plan.backend}.so", "link", [*objects, _STUB], link, f"link {plan.name}"))
    return "\n".join([_RULES, *edges])


def _edge(output: str, rule: str, inputs: Sequence[str], command: Sequence[str], description: str) -> str:
    paths = [re.sub(r"[$ :]", r"$\g<0>", path) for path in (output, *inputs)]
    return (
        f"build {paths[0]}: {rule} {' '.join(paths[1:])}\n"
        f"  tool = {ninja.escape(shlex.join(command))}\n"
        f"  description = {ninja.escape(description)}\n"
    )


def _headers_of(unit: Unit, folder: Path) -> set[str]:
    words = re.findall(r"(?:\\.|\S)+", (folder / f"{unit.object}.d").read_text(encoding="utf-8"))
    return {os.path.normpath(re.sub(r"\\(.)", r"\1", word).replace("$$", "$")) for word in words}
