"""The command line of the build."""

import argparse
import sys
from pathlib import Path

from .. import PROJECT_ROOT
from .errors import BuildError
from .pipeline import BuildOptions, build_into


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m tools.build", description="Build the variants in build.toml without Nix."
    )
    parser.add_argument("--backend", choices=["cpu", "cuda"], help="build one variant (default: both)")
    parser.add_argument("--arch", help="build one GPU arch, as in 90, or its PTX alone, as in 75-ptx")
    parser.add_argument("--out", type=Path, default=PROJECT_ROOT / "build", help="default: build/")
    parser.add_argument("--jobs", type=int, help="compilers to run at once (default: one per core)")
    parser.add_argument("--verbose", action="store_true", help="print registers and spills (ptxas -v)")
    args = parser.parse_args(argv)
    if args.jobs is not None and args.jobs < 1:
        parser.error("--jobs must be at least 1")

    options = BuildOptions(backend=args.backend, arch=args.arch, jobs=args.jobs, verbose=args.verbose)
    try:
        build_into(args.out, options)
    except BuildError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
