"""Runs programs for the packaging tests."""

import importlib.util
import os
import subprocess
import sys

import pytest

from tools.build.toolchain import find_cuda, find_torch

CUDA = find_cuda(find_torch())
needs_nvcc = pytest.mark.skipif(CUDA is None and not os.environ.get("CI"), reason="needs nvcc")

# These would point a child at this checkout or at the user's account and cache, or change what it builds.
_NOT_INHERITED = (
    "PYTHONPATH",
    "LOCAL_KERNELS",
    "LTX_KERNELS_",
    "MAKE",
    "MFLAGS",
    "HF_",
    "HUGGING",
    "KERNELS_",
)


def needs_module(name):
    is_missing = importlib.util.find_spec(name) is None
    return pytest.mark.skipif(is_missing and not os.environ.get("CI"), reason=f"needs {name}")


def skip_outside_ci(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def run(*command, cwd, env=None, check=True):
    """Returns the finished process, with both of its streams in `stdout`."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
    result = subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env=inherited | {name: str(value) for name, value in (env or {}).items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    assert not check or result.returncode == 0, result.stdout
    return result


def python(*arguments, **options):
    return run(sys.executable, *arguments, **options)


def pip_install(target, *arguments, **options):
    return python("-m", "pip", "install", "--no-deps", "--target", target, *arguments, **options)


def last_line(result):
    return result.stdout.splitlines()[-1]
