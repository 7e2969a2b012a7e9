"""How `make test-old-cuda` comes by its toolkit. CI runs the target itself."""

import shutil

import pytest

from tests.packaging.commands import last_line, python
from tools import PROJECT_ROOT


@pytest.fixture
def programs(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/g++").symlink_to(shutil.which("g++"))
    return tmp_path / "bin"


def check(programs):
    env = {"PATH": programs, "CUDA_HOME": "", "LTX_KERNELS_CACHE": programs.parent / "cache"}
    return python("-m", "tools.oldest_cuda", cwd=PROJECT_ROOT, env=env, check=False)


def test_it_says_that_it_skipped(programs):
    result = check(programs)
    assert result.returncode == 0
    assert last_line(result).startswith("SKIPPED: there is no CUDA 12.6")


def test_a_failed_install_is_no_skip(programs):
    (programs / "micromamba").symlink_to(shutil.which("false"))
    result = check(programs)
    assert result.returncode == 1
    assert last_line(result).startswith("error: micromamba could not install CUDA 12.6")
