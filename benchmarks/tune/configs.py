"""Configs, and the small library that each is built into."""

from __future__ import annotations

import ctypes
import hashlib
import itertools
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from tools import PROJECT_ROOT
from tools.build import nvcc_command

from .subject import Launch, Subject

CACHE = PROJECT_ROOT / ".cache" / "tune"
SOURCES = PROJECT_ROOT / "kernel_src"


class Built(NamedTuple):
    config: str
    library: Path | None
    remark: str  # the compiler's error, or its warning of spills or serialised wgmma


def expand(grids: Sequence[str]) -> list[str]:
    """Each grid, such as "kBlockN=64,128 kStages=2", gives every combination. The defaults come first."""
    configs = [""]
    for grid in grids:
        axes = []
        for setting in grid.split():
            if not re.fullmatch(r"k\w+=\d+(,\d+)*", setting):
                raise ValueError(f"--try takes settings such as kBlockN=64,128, got {setting!r}")
            name, values = setting.split("=")
            axes.append([f"{name}={value}" for value in values.split(",")])
        configs += map(" ".join, itertools.product(*axes))
    return list(dict.fromkeys(configs))


def config_header(subject: Subject, config: str) -> str:
    # Taking the member's type from the defaults makes a misspelt name an error.
    members = [
        f"static constexpr decltype(Defaults::{each.split('=')[0]}) {each};" for each in config.split()
    ]
    macros = {**subject.macros, "OVERRIDES": " ".join(members)}
    return "".join(f"#define {name} {value}\n" for name, value in macros.items())


def _remark(log: str) -> str:
    spilled = sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))
    remarks = [f"spills {spilled} B"] * bool(spilled) + ["wgmma serialised"] * ("are serialized" in log)
    return ", ".join(remarks)


def build(subject: Subject, config: str, arch: str) -> Built:
    header = config_header(subject, config)
    sources = [subject.harness, *sorted(path for path in SOURCES.rglob("*") if path.is_file())]
    key = hashlib.sha256((header + arch).encode() + b"".join(path.read_bytes() for path in sources))
    folder = CACHE / key.hexdigest()[:16]
    library, log = folder / "kernel.so", folder / "log"
    if not (library.exists() and log.exists()):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.h").write_text(header)
        command = [*nvcc_command(), f"-gencode=arch=compute_{arch},code=sm_{arch}", "-Xptxas=-v", "-shared"]
        command += ["-Xlinker=-s", f"-I{SOURCES}", f"-I{folder}", str(subject.harness), "-o", str(library)]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            lines = (result.stdout + result.stderr).splitlines()
            return Built(config, None, next((line for line in lines if "error" in line), lines[-1]))
        log.write_text(result.stderr)
    return Built(config, library, _remark(log.read_text()))


def open_library(path: Path) -> Launch:
    run = ctypes.CDLL(str(path)).run
    run.restype = ctypes.c_char_p

    def launch(tensors: Sequence[Tensor | None], sizes: Sequence[int]) -> None:
        pointers = (ctypes.c_void_p * len(tensors))(
            *(None if each is None else each.data_ptr() for each in tensors)
        )
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        if error := run(pointers, (ctypes.c_int * len(sizes))(*sizes), stream):
            raise RuntimeError(error.decode())

    return launch
