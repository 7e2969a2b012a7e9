"""CUDA 12.6 cannot build the sm_100 section. This follows a call in a build that lacks it."""

import pytest

from tests.packaging.commands import run
from tools import PROJECT_ROOT
from tools.build.toolchain import find_host_compiler

# Each launcher that is linked answers with its name.
PROGRAM = """
#include <cstdio>
#include "{family}/launchers.h"
namespace ltx::{family} {{ {launchers} }}
using namespace ltx::{family};
int main() {{ puts({entry}({params}{{}}, Plan{{Kernel::kTcgen05}}, {{}}, nullptr).error); }}
"""
LAUNCHER = 'Status launch_{0}(const {1}&, const Plan&, const DeviceFacts&, Stream) {{ return {{"{0}"}}; }}'


@pytest.mark.parametrize(
    ("family", "entry", "params"), [("gemm", "linear", "DecodeParams"), ("attention", "forward", "Params")]
)
@pytest.mark.parametrize(("linked", "taken"), [(["sm80", "sm100"], "sm100"), (["sm80"], "sm80")])
def test_a_build_without_tcgen05_takes_the_mma_kernel(tmp_path, family, entry, params, linked, taken):
    launchers = " ".join(LAUNCHER.format(each, params) for each in linked)
    program = PROGRAM.format(family=family, entry=entry, params=params, launchers=launchers)
    (tmp_path / "main.cpp").write_text(program)
    sources = PROJECT_ROOT / "kernel_src"
    files = [sources / family / f"{entry}.cpp", *(sources / family).glob("**/plan.cpp")]
    run(find_host_compiler().path, "-std=c++17", f"-I{sources}", "main.cpp", *files, cwd=tmp_path)
    assert run(tmp_path / "a.out", cwd=tmp_path).stdout.strip() == taken
