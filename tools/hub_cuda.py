"""Builds with the oldest or the newest CUDA release of the Hub builder, as C++20, and loads the result."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from . import PROJECT_ROOT
from .build import BuildError
from .build.manifest import parse_version
from .build.pipeline import BuildOptions, build_into, cache_dir
from .build.toolchain import OLDEST_CUDA, Cuda, find_cuda, inspect_nvcc

RELEASES = {"oldest": "{}.{}".format(*OLDEST_CUDA), "newest": "13.2"}


def main() -> int | str:
    parser = argparse.ArgumentParser(prog="python -m tools.hub_cuda", description=__doc__)
    parser.add_argument("release", choices=RELEASES)
    parser.add_argument("--all-archs", action="store_true", help="default: each section's first arch")
    parser.add_argument("--jobs", type=int, help="compilers to run at once (default: one per core)")
    parser.add_argument("--verbose", action="store_true", help="print registers and spills (ptxas -v)")
    args = parser.parse_args()
    if args.jobs is not None and args.jobs < 1:
        parser.error("--jobs must be at least 1")

    release = RELEASES[args.release]
    options = BuildOptions(
        backend="cuda", first_archs=not args.all_archs, jobs=args.jobs, verbose=args.verbose, cxx_standard=20
    )
    try:
        cuda = _find_or_install(release)
        if cuda is None:
            print(f"SKIPPED: there is no CUDA {release} in CUDA_HOME, and no micromamba to install it")
            return 0
        with tempfile.TemporaryDirectory(prefix=f"cuda-{release}-") as out:
            build_into(Path(out), replace(options, cuda=cuda))
            _load(next(Path(out).iterdir()))
    except BuildError as error:
        return f"error: {error}"
    print(f"CUDA {release} builds the package, and get_kernel loads it")
    return 0


def _find_or_install(release: str) -> Cuda | None:
    cuda = find_cuda(torch=None)
    if cuda and cuda.version == parse_version(release):
        return cuda
    home = cache_dir(PROJECT_ROOT) / f"cuda-{release}"
    if not (home / ".installed").exists():
        micromamba = shutil.which("micromamba")
        if micromamba is None:
            return None
        _install(micromamba, release, home)
    return inspect_nvcc(home / "bin/nvcc")


def _install(micromamba: str, release: str, home: Path) -> None:
    shutil.rmtree(home, ignore_errors=True)
    channel = ["--override-channels", "--channel", "conda-forge"]
    # `cuda-nvcc` would bring a host compiler too.
    command = [micromamba, "create", "--quiet", "--yes", "--prefix", str(home), *channel]
    if subprocess.call([*command, f"cuda-nvcc-impl={release}"]) != 0:
        raise BuildError(f"micromamba could not install CUDA {release} in {home}")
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
