"""Finds the compilers and the headers of Python and torch."""

import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from .errors import BuildError
from .manifest import Version, parse_version

OLDEST_CUDA = (12, 6)
CUDA_OF_WHEELS = (13, 0)  # The `nvcc` dependency group in pyproject.toml.


@dataclass(frozen=True)
class HostCompiler:
    path: str
    identity: str


@dataclass(frozen=True)
class Torch:
    include_dir: Path
    release: str
    cuda: Version | None

    def accepts(self, toolkit: Version) -> bool:
        """Whether `get_kernel` under this torch would take a variant built with that CUDA toolkit."""
        return self.cuda is None or (toolkit[0] == self.cuda[0] and toolkit <= self.cuda)


@dataclass(frozen=True)
class Cuda:
    nvcc: Path
    identity: str
    version: Version
    archs: tuple[int, ...]
    include_dirs: tuple[str, ...]
    library_dirs: tuple[str, ...]


@dataclass(frozen=True)
class Toolchain:
    host: HostCompiler
    python_include_dir: Path
    torch: Torch
    cuda: Cuda | None


def find_toolchain(*, with_cuda: bool, site_dirs: Sequence[str] = ()) -> Toolchain:
    """`site_dirs` are searched for torch and the nvcc wheels after `sys.path`."""
    if sys.platform != "linux":
        raise BuildError("the build needs Linux")
    host = find_host_compiler()
    torch = find_torch(site_dirs)
    if torch is None:
        raise BuildError(f"torch is not installed for {sys.executable}, and the build needs its headers")
    cuda = require_cuda(torch, site_dirs) if with_cuda else None
    return Toolchain(host, _find_python_headers(), torch, cuda)


def find_host_compiler() -> HostCompiler:
    name = os.environ.get("CXX") or "g++"
    path = shutil.which(name)
    if path is None:
        raise BuildError(f"the C++ compiler {name} was not found: install g++, or name a compiler in CXX")
    return HostCompiler(os.path.abspath(path), _output_of(path, "--version"))


def find_torch(site_dirs: Sequence[str] = ()) -> Torch | None:
    # Importing torch would take longer than a build with nothing to do.
    for folder in _installed("torch", site_dirs):
        if (folder / "include/torch").is_dir():
            facts = runpy.run_path(str(folder / "version.py"))
            cuda = parse_version(facts["cuda"]) if facts["cuda"] else None
            return Torch(folder / "include", facts["__version__"].split("+")[0], cuda)
    return None


def find_cuda(torch: Torch | None, site_dirs: Sequence[str] = ()) -> Cuda | None:
    """The first toolkit that suits torch, or failing that the first that can compile the sources."""
    fallback = None
    for nvcc in _nvcc_candidates(site_dirs):
        cuda = inspect_nvcc(nvcc)
        if cuda.version >= OLDEST_CUDA:
            if torch is None or torch.accepts(cuda.version):
                return cuda
            fallback = fallback or cuda
    return fallback


def require_cuda(torch: Torch | None, site_dirs: Sequence[str] = ()) -> Cuda:
    cuda = find_cuda(torch, site_dirs)
    if cuda is None:
        raise BuildError(
            f"no nvcc {OLDEST_CUDA[0]}.{OLDEST_CUDA[1]} or newer in CUDA_HOME, on PATH or among the wheels: "
            "install one (`pip install --group nvcc`), or build with `--backend cpu`"
        )
    return cuda


def needs_nvcc_wheels(site_dirs: Sequence[str] = ()) -> bool:
    """True if there is no nvcc, or if the wheels suit the installed torch and the machine's does not."""
    torch = find_torch(site_dirs)
    cuda = find_cuda(torch, site_dirs)
    if cuda is None:
        return True
    return torch is not None and not torch.accepts(cuda.version) and torch.accepts(CUDA_OF_WHEELS)


def _nvcc_candidates(site_dirs: Sequence[str]) -> Iterator[Path]:
    if home := os.environ.get("CUDA_HOME"):
        yield from Path(home).absolute().glob("bin/nvcc")
    if on_path := shutil.which("nvcc"):
        yield Path(on_path).absolute()
    for folder in _installed("nvidia", site_dirs):
        yield from sorted(folder.glob("cu*/bin/nvcc"), reverse=True)


def inspect_nvcc(nvcc: Path) -> Cuda:
    identity = _output_of(nvcc, "--version")
    release = re.search(r"release (\d+\.\d+)", identity)
    if release is None:
        raise BuildError(f"{nvcc} --version names no CUDA release:\n{identity}")
    archs = sorted({int(arch) for arch in re.findall(r"compute_(\d+)", _output_of(nvcc, "--list-gpu-arch"))})

    # nvcc may be a wrapper script, so ask it where its toolkit is.
    steps = _output_of(nvcc, "-ccbin", find_host_compiler().path, "--dryrun", "-E", "-x", "cu", os.devnull)
    settings = dict(re.findall(r"^#\$ (\w+)=(.*)$", steps, re.MULTILINE))
    include_dirs = re.findall(r'"-I([^"]+)"', settings.get("INCLUDES", ""))
    include_dirs += re.findall(r'"-isystem" "([^"]+)"', settings.get("SYSTEM_INCLUDES", ""))
    library_dirs = re.findall(r'"-L([^"]+)"', settings.get("LIBRARIES", ""))
    if "TOP" in settings:  # The wheels keep their libraries in lib/, where nvcc itself does not look.
        library_dirs.append(f"{settings['TOP']}/lib")
    return Cuda(
        nvcc, identity, parse_version(release[1]), tuple(archs), tuple(include_dirs), tuple(library_dirs)
    )


def _find_python_headers() -> Path:
    folder = Path(sysconfig.get_path("include"))
    if not (folder / "Python.h").is_file():
        raise BuildError(f"Python.h is not in {folder}: install Python's headers (python3-dev on Debian)")
    return folder


def _installed(package: str, site_dirs: Sequence[str]) -> list[Path]:
    folders = (Path(site, package).absolute() for site in (*sys.path, *site_dirs))
    return [folder for folder in folders if folder.is_dir()]


def _output_of(*command: str | Path) -> str:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise BuildError(f"`{' '.join(map(str, command))}` failed:\n{result.stdout}{result.stderr}")
    return result.stdout + result.stderr
