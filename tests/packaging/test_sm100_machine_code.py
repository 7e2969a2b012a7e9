"""The sm_100a code in the local build: it has the intended instructions, and keeps to its registers."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.packaging.commands import run, skip_outside_ci
from tools.local import use_local_build

GEMM = {
    *("UTCHMMA.2CTA", "UTCBAR.2CTA.MULTICAST", "LDTM.16dp256bit.x2"),
    *("UTMALDG.4D.2CTA", "UTMALDG.4D", "UTMASTG.4D"),
}
ATTENTION = {"UTCHMMA", "UTCBAR", "LDTM.x32", "STTM.x32", "UTMALDG.4D", "UTMASTG.4D", "MUFU.EX2"}


def find_program(name):
    wheels = [str(folder) for site in sys.path for folder in Path(site).glob("nvidia/cu*/bin")]
    program = shutil.which(name, path=os.pathsep.join([*wheels, os.environ["PATH"]]))
    return Path(program) if program else skip_outside_ci(f"needs {name}")


def find_binary():
    for metadata in use_local_build().rglob("metadata.json"):
        if "10.0a" in (json.loads(metadata.read_text())["backend"].get("archs") or ()):
            return next(metadata.parent.glob("*.so"))
    return skip_outside_ci("needs a build with sm_100a")


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    """By mangled name: a kernel's resources, and its instructions."""
    folder = tmp_path_factory.mktemp("cubins")
    cuobjdump, env = find_program("cuobjdump"), {"NVDISASM_PATH": find_program("nvdisasm").parent}
    run(cuobjdump, "--extract-elf", "sm_100a", find_binary(), cwd=folder)
    found = {}
    for cubin in folder.iterdir():
        text = run(cuobjdump, "--dump-resource-usage", "--dump-sass", cubin, cwd=folder, env=env).stdout
        usage = dict(re.findall(r"Function (\w+):\s+(.*)", text))
        for part in text.split("Function : ")[1:]:
            name = part.split()[0]
            resources = {key: int(value) for key, value in re.findall(r"(\w+):(\d+)", usage[name])}
            found[name] = resources, re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?(.*?) ?;", part)
    return found


def named(kernels, name, count):
    chosen = [each for mangled, each in kernels.items() if name in mangled]
    assert len(chosen) == count
    return chosen


def opcodes(instructions):
    return {each.split()[0] for each in instructions}


def test_gemm_runs_on_pairs_of_blocks(kernels):
    for _, instructions in named(kernels, "tcgen05_linear", 2):
        assert opcodes(instructions) >= GEMM


def test_attention_takes_q_from_shared_memory_and_p_from_tensor_memory(kernels):
    for _, instructions in named(kernels, "tcgen05_attention", 4):
        assert opcodes(instructions) >= ATTENTION
        assert set(re.findall(r"^UTCHMMA (\w+)\[", "\n".join(instructions), re.MULTILINE)) == {
            "gdesc",
            "tmem",
        }


def test_attention_s_warpgroups_ask_for_no_more_registers_than_the_block_has(kernels):
    """If they did, they would wait for ever."""
    for resources, instructions in named(kernels, "tcgen05_attention", 4):
        asked = dict(re.findall(r"USETMAXREG\.(\w+).* (0x\w+)", "\n".join(instructions)))
        assert 2 * int(asked["TRY_ALLOC"], 16) + int(asked["DEALLOC"], 16) <= 3 * resources["REG"]


def test_nothing_spills_or_falls_back_to_older_tensor_instructions(kernels):
    for resources, instructions in named(kernels, "tcgen05", 6):
        assert resources["STACK"] == resources["LOCAL"] == 0
        assert not {each.split(".")[0] for each in opcodes(instructions)} & {"LDL", "STL", "HMMA"}
