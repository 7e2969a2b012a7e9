"""Builds with the oldest CUDA release that the Hub builder takes, as C++20, and loads the result."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from . import PROJECT_ROOT
from .build import BuildError, BuildOptions, build_into
from .build.pipeline import cache_dir
from .build.toolchain import OLDEST_CUDA, Cuda, find_cuda, inspect_nvcc

RELEASE = "{}.{}".format(*OLDEST_CUDA)


def main() -> int | str:
    parser = argparse.ArgumentParser(prog="python -m tools.oldest_cuda", description=__doc__)
    parser.add_argument("--all-archs", action="store_true", help="default: each section's first arch")
    parser.add_argument("--jobs", type=int, help="compilers to run at once (default: one per core)")
    parser.add_argument("--verbose", action="store_true", help="print registers and spills (ptxas -v)")
    args = parser.parse_args()
    if args.jobs is not None and args.jobs < 1:
        parser.error("--jobs must be at least 1")

    options = BuildOptions(
        backend="cuda", first_archs=not args.all_archs, jobs=args.jobs, verbose=args.verbose, cxx_standard=20
    )
    try:
        cuda = _find_or_install()
        if cuda is None:
            print(f"SKIPPED: there is no CUDA {RELEASE} in CUDA_HOME, and no micromamba to install it")
            return 0
        with tempfile.TemporaryDirectory(prefix=f"cuda-{RELEASE}-") as out:
            build_into(Path(out), replace(options, cuda=cuda))
            _load(next(Path(out).iterdir()))
    except BuildError as error:
        return f"error: {error}"
    print(f"CUDA {RELEASE} builds the package, and get_kernel loads it")
    return 0


def _find_or_install() -> Cuda | None:
    cuda = find_cuda(torch=None)
    if cuda and cuda.version == OLDEST_CUDA:
        return cuda
    home = cache_dir(PROJECT_ROOT) / f"cuda-{RELEASE}"
    if not (home / ".installed").exists():
        micromamba = shutil.which("micromamba")
        if micromamba is None:
            return None
        _install(micromamba, home)
    return inspect_nvcc(home / "bin/nvcc")


def _install(micromamba: str, home: Path) -> None:
    shutil.rmtree(home, ignore_errors=True)
    channel = ["--override-channels", "--channel", "conda-forge"]
    # `cuda-nvcc` would bring a host compiler too.
    command = [micromamba, "create", "--quiet", "--yes", "--prefix", str(home), *channel]
    if subprocess.call([*command, f"cuda-nvcc-impl={RELEASE}"]) != 0:
        raise BuildError(f"micromamba could not install CUDA {RELEASE} in {home}")
    (home / ".installed").touch()


def _load(variant: Path) -> None:
    """A symbol that is missing shows only now."""
    environment = {**os.environ, "LTX_KERNELS_BUILD": str(variant)}
    environment.pop("LOCAL_KERNELS", None)
    command = [sys.executable, "-c", "import tools.local; tools.local.load_kernels()"]
    if subprocess.call(command, cwd=PROJECT_ROOT, env=environment) != 0:
        raise BuildError(f"get_kernel cannot load {variant.name}")


if __name__ == "__main__":
    sys.exit(main())
