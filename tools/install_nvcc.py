"""Installs the nvcc wheels into this environment, unless the machine has an nvcc that suits its torch."""

import subprocess
import sys

from . import PROJECT_ROOT
from .build import BuildError
from .build.toolchain import needs_nvcc_wheels


def main() -> int | str:
    try:
        if not needs_nvcc_wheels():
            return 0
    except BuildError as error:
        return f"error: {error}"
    return subprocess.call([sys.executable, "-m", "pip", "install", "--group", "nvcc"], cwd=PROJECT_ROOT)


if __name__ == "__main__":
    sys.exit(main())
