"""How `make test-old-cuda` and `test-new-cuda` come by their toolkits. CI runs the targets themselves."""

import shutil

import pytest

from tests.packaging.commands import last_line, python
from tools import PROJECT_ROOT


@pytest.fixture
def programs(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/g++").symlink_to(shutil.which("g++"))
    return tmp_path / "bin"


def check(programs, which):
    env = {"PATH": programs, "CUDA_HOME": "", "LTX_KERNELS_CACHE": programs.parent / "cache"}
    return python("-m", "tools.hub_cuda", which, cwd=PROJECT_ROOT, env=env, check=False)


@pytest.mark.parametrize(("which", "release"), [("oldest", "12.6"), ("newest", "13.2")])
def test_it_says_that_it_skipped(programs, which, release):
    result = check(programs, which)
    assert result.returncode == 0
    assert last_line(result).startswith(f"SKIPPED: there is no CUDA {release}")


def test_a_failed_install_is_no_skip(programs):
    (programs / "micromamba").symlink_to(shutil.which("false"))
    result = check(programs, "oldest")
    assert result.returncode == 1
    assert last_line(result).startswith("error: micromamba could not install CUDA 12.6")
