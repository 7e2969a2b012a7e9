"""`python -m tools.build` and `tools.local`, as a user runs them, on a toy project."""

import base64
import hashlib
import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from tests.packaging.commands import last_line, needs_nvcc, pip_install, python, run
from tests.packaging.toy_project import FILES
from tools import PROJECT_ROOT
from tools.build import BuildError, nvcc_command
from tools.build.archs import parse_arch_option, targets_of
from tools.build.manifest import Section
from tools.build.sources import write_files
from tools.build.toolchain import Cuda, Torch


class Toy:
    def __init__(self, root):
        self.root = root

    def build(self, *options, env=None):
        """Returns the files that were compiled."""
        output = python("-m", "tools.build", *options, cwd=self.root, env=env).stdout
        return set(re.findall(r"^\[\d+/\d+\] (?:cpu|cuda) (.+)", output, re.MULTILINE))

    def error_of(self, *options, env=None):
        result = python("-m", "tools.build", *options, cwd=self.root, env=env, check=False)
        assert result.returncode == 1
        assert "Traceback" not in result.stdout
        return result.stdout

    def edit(self, name, old, new):
        text = (self.root / name).read_text()
        assert old in text
        (self.root / name).write_text(text.replace(old, new))

    def variant(self, backend, out="build"):
        (folder,) = (self.root / out).glob("*-cpu-*" if backend == "cpu" else "*-cu[0-9]*")
        return folder

    def metadata(self, backend):
        return json.loads((self.variant(backend) / "metadata.json").read_text())

    def evaluate(self, expression, backend):
        script = f"from tools.local import load_kernels; k = load_kernels(); print({expression})"
        env = {"LTX_KERNELS_BUILD": self.variant(backend), "HF_HUB_OFFLINE": 1}
        return last_line(python("-c", script, cwd=self.root, env=env))


def write_toy(root):
    write_files(root, {name: text.encode() for name, text in FILES.items()})
    shutil.copytree(PROJECT_ROOT / "tools", root / "tools")
    return Toy(root)


def assert_digest_is_right(variant):
    files = (path for path in variant.rglob("*") if path.is_file() and path.name != "metadata.json")
    hashes = {
        str(path.relative_to(variant)): base64.b64encode(hashlib.sha256(path.read_bytes()).digest()).decode()
        for path in files
    }
    digest = json.loads((variant / "metadata.json").read_text())["digest"]
    assert digest == {"algorithm": "sha256", "files": hashes}


def path_without_nvcc():
    folders = os.environ["PATH"].split(os.pathsep)
    path = os.pathsep.join(folder for folder in folders if not Path(folder, "nvcc").exists())
    if shutil.which("g++", path=path) is None:
        pytest.skip("nvcc and g++ share a folder")
    return {"PATH": path, "CUDA_HOME": ""}


@pytest.fixture
def toy(tmp_path):
    return write_toy(tmp_path / "toy")


@pytest.fixture(scope="module")
def first_build(tmp_path_factory):
    project = write_toy(tmp_path_factory.mktemp("first") / "toy")
    project.build()
    return project


@pytest.fixture
def built(first_build, tmp_path):
    return Toy(shutil.copytree(first_build.root, tmp_path / "toy"))


@pytest.mark.slow
@needs_nvcc
class TestBuilds:
    @pytest.mark.parametrize(("backend", "has_sm90"), [("cpu", False), ("cuda", True)])
    def test_variant_loads_through_get_kernel(self, built, backend, has_sm90):
        assert_digest_is_right(built.variant(backend))
        prefix = built.metadata(backend)["id"]
        answer = built.evaluate("k.ops.tile(), k.ops.has_sm90(), k.add_op_namespace_prefix('f')", backend)
        assert answer == f"64 {has_sm90} {prefix}::f"

    def test_lone_cpu_variant_loads_under_a_cuda_torch(self, built):
        shutil.rmtree(built.variant("cuda"))
        script = "import torch, tools.local; torch.version.cuda = '13.0'; k = tools.local.load_kernels()"
        result = python("-c", f"{script}; print(k.__name__)", cwd=built.root)
        assert last_line(result) == built.metadata("cpu")["id"]

    def test_nothing_is_redone_without_an_edit(self, built):
        (built.root / "kernel_src/tile.h").touch()
        before = built.variant("cuda").stat().st_ino
        assert built.build() == set()
        assert built.variant("cuda").stat().st_ino == before

    def test_header_edit_reaches_the_binary(self, built):
        built.edit("kernel_src/tile.h", "64", "128")
        assert built.build() == {"kernel_src/plan.cpp"}
        assert built.evaluate("k.ops.tile()", "cpu") == "128"

    @pytest.mark.parametrize(
        ("name", "old", "new", "recompiled"),
        [
            ("kernel_src/device.cuh", "1.0f", "2.0f", {"kernel_src/fill.cu"}),
            ("build.toml", '["9.0a"]', '["9.0a"]\ncuda-flags = ["-lineinfo"]', {"kernel_src/sm90.cu"}),
            ("torch-ext/toy_kernels/nested/extra.py", "1", "2", set()),
        ],
        ids=["device header", "flag", "python"],
    )
    def test_edit_changes_the_id_and_recompiles_little(self, built, name, old, new, recompiled):
        before = built.metadata("cuda")["id"]
        built.edit(name, old, new)
        assert built.build("--backend", "cuda") == recompiled
        assert built.metadata("cuda")["id"] != before

    def test_one_arch_leaves_out_sections_and_evicts_nothing(self, built):
        full = built.metadata("cuda")
        assert full["backend"] == {"type": "cuda", "archs": ["7.5", "8.0", "9.0+PTX", "9.0a"]}
        assert built.build("--arch", "75-ptx") == {"kernel_src/fill.cu"}
        assert built.metadata("cuda")["backend"]["archs"] == ["7.5+PTX"]
        assert built.metadata("cuda")["id"] != full["id"]
        assert built.evaluate("k.ops.has_sm90()", "cuda") == "False"
        assert built.build() == set()
        assert built.metadata("cuda")["id"] == full["id"]
        assert built.build("--arch", "75-ptx", "--jobs", "1") == set()

    def test_another_checkout_shares_the_objects(self, built, tmp_path):
        other = write_toy(tmp_path / "other")
        assert other.build(env={"LTX_KERNELS_CACHE": built.root / ".cache"}) == set()
        assert other.metadata("cuda") == built.metadata("cuda")

    def test_flags_that_nvcc_reads_by_itself_count(self, built):
        compiled = built.build(env={"NVCC_APPEND_FLAGS": "-lineinfo"})
        assert compiled == {"kernel_src/fill.cu", "kernel_src/sm90.cu"}

    def test_two_builds_load_in_one_process(self, built):
        first = shutil.copytree(built.variant("cpu"), built.root / "first")
        built.edit("kernel_src/tile.h", "64", "128")
        built.build("--backend", "cpu")
        other = f"__import__('kernels').get_local_kernel(__import__('pathlib').Path({str(first)!r}))"
        assert built.evaluate(f"k.ops.tile(), {other}.ops.tile()", "cpu") == "128 64"

    def test_unlisted_device_header_is_an_error_every_time(self, built):
        built.edit("build.toml", ', "kernel_src/device.cuh"', "")
        for _ in range(2):
            assert "fill.cu includes kernel_src/device.cuh, which build.toml does not" in built.error_of()

    def test_spaces_and_dollars_stay_text(self, tmp_path):
        toy = write_toy(tmp_path / "my $HOME toy")
        source, header = "kernel_src/a $b.cpp", "kernel_src/c $d.h"
        (toy.root / "kernel_src/plan.cpp").rename(toy.root / source)
        (toy.root / "kernel_src/tile.h").rename(toy.root / header)
        toy.edit(source, "tile.h", "c $d.h")
        toy.edit(header, "64", "sizeof(TEXT)")
        toy.edit("build.toml", "kernel_src/plan.cpp", source)
        toy.edit("build.toml", "kernel_src/tile.h", header)
        toy.edit("build.toml", "depends = []", "depends = []\ncxx-flags = ['-DTEXT=\"$in  $(x);\"']")
        toy.build("--arch", "90")
        assert toy.evaluate("k.ops.tile()", "cuda") == str(len("$in  $(x);") + 1)
        assert toy.build("--arch", "90") == set()
        toy.edit("build.toml", f', "{header}"', "")
        assert f"{source} includes {header}, which" in toy.error_of("--arch", "90")

    def test_stale_files_go_and_strangers_stay(self, built):
        shutil.copytree(built.variant("cuda"), built.root / "build/torch-stable-abi210-cu999-x86_64-linux")
        write_files(built.root / "build", {"torch-notes/keep.txt": b""})
        (built.root / "torch-ext/toy_kernels/nested/extra.py").unlink()
        built.build("--backend", "cuda")
        names = {path.name for path in built.variant("cuda").iterdir()}
        binary = built.metadata("cuda")["id"] + ".abi3.so"
        assert names == {"__init__.py", "_ops.py", "metadata.json", binary}
        assert (built.variant("cpu") / "nested/extra.py").exists()
        assert (built.root / "build/torch-notes/keep.txt").exists()

    def test_builds_at_once_leave_a_whole_variant(self, toy):
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda arch: toy.build("--backend", "cuda", "--arch", arch), ["90", "90", "80"]))
        assert_digest_is_right(toy.variant("cuda"))
        assert list((toy.root / "build").iterdir()) == [toy.variant("cuda")]
        has_sm90 = "9.0a" in toy.metadata("cuda")["backend"]["archs"]
        assert toy.evaluate("k.ops.has_sm90()", "cuda") == str(has_sm90)

    def test_verbose_reports_registers_from_the_cache(self, built):
        output = python("-m", "tools.build", "--verbose", "--out", "elsewhere", cwd=built.root).stdout
        assert re.search(r"Used \d+ registers", output)
        assert "no work to do" in output
        assert_digest_is_right(built.variant("cuda", out="elsewhere"))

    def test_compile_error_is_shown_and_keeps_the_last_build(self, built):
        before = built.metadata("cuda")
        built.edit("kernel_src/fill.cu", "kFill", "kMissing")
        assert re.search(r"kernel_src/fill.cu\(\d+\): error.*kMissing", built.error_of("--backend", "cuda"))
        assert built.metadata("cuda") == before

    def test_nvcc_command_builds_a_program(self, tmp_path):
        (tmp_path / "main.cu").write_text("__global__ void idle() {}\nint main() { return 7; }\n")
        run(*nvcc_command(), "-gencode=arch=compute_90,code=sm_90", "main.cu", "-o", "main", cwd=tmp_path)
        assert run(tmp_path / "main", cwd=tmp_path, check=False).returncode == 7


@pytest.mark.slow
def test_nvcc_wheels_stand_in_for_a_toolkit(toy, tmp_path):
    pip_install(tmp_path / "site", "--group", "nvcc", cwd=PROJECT_ROOT)
    toy.build(
        "--backend", "cuda", "--arch", "90", env={**path_without_nvcc(), "PYTHONPATH": tmp_path / "site"}
    )
    assert toy.evaluate("k.ops.has_sm90()", "cuda") == "True"


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("build.toml", "kernel_src/sm90.cu", "kernel_src/gone.cu", "gone.cu, which does not exist"),
        ("build.toml", "kernel_src/sm90.cu", "kernel_src/fill.cu", "a .cu file belongs to one section"),
        ("build.toml", "kernel_src/sm90.cu", "../sm90.cu", "not a plain path inside the project"),
        ("build.toml", ', "kernel_src/tile.h"', "", "kernel_src/tile.h, which build.toml does not list"),
        ("build.toml", 'license = "Apache-2.0"', "", "lacks the key 'license'"),
        ("build.toml", "[general]", "[general", "cannot read"),
    ],
    ids=["missing file", "cu listed twice", "outside", "unlisted header", "missing key", "bad toml"],
)
def test_bad_manifest_is_named(toy, name, old, new, message):
    toy.edit(name, old, new)
    assert message in toy.error_of("--backend", "cpu")


@needs_nvcc
@pytest.mark.parametrize("arch", ["sm_90", "9.0", "91", "90-sass"])
def test_bad_arch_is_named_beside_the_good_ones(toy, arch):
    assert re.search(rf"bad arch '{arch}'.* 80, ", toy.error_of("--arch", arch))


def test_arch_needs_the_cuda_backend(toy):
    assert "only for the cuda backend" in toy.error_of("--backend", "cpu", "--arch", "90")


def test_missing_host_compiler_is_named(toy):
    assert "compiler no-such-g++ was not found" in toy.error_of(env={"CXX": "no-such-g++"})


def test_missing_nvcc_comes_with_both_ways_out(toy):
    # An empty sys.path hides the environment's own nvcc wheels, if it has any.
    script = "from tools.build.toolchain import require_cuda, sys; sys.path.clear(); require_cuda(None)"
    result = python("-c", script, cwd=toy.root, env=path_without_nvcc(), check=False)
    assert re.search(r"no nvcc.*--group nvcc.*--backend cpu", result.stdout)


def test_loading_without_a_build_says_what_to_run(toy):
    result = python("-c", "import tools.local; tools.local.load_kernels()", cwd=toy.root, check=False)
    assert last_line(result).endswith(f"no build of org/toy-kernels in {toy.root}/build: run `make build`")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, "org/toy-kernels={root}/build"),
        ({"LTX_KERNELS_BUILD": "other"}, "org/toy-kernels={root}/other"),
        ({"LOCAL_KERNELS": "a/b=c"}, "a/b=c:org/toy-kernels={root}/build"),
        ({"LOCAL_KERNELS": "org/toy-kernels=mine", "LTX_KERNELS_BUILD": "other"}, "org/toy-kernels=mine"),
    ],
)
def test_local_kernels_is_extended_and_never_overridden(toy, before, after):
    script = "import os, tools.local; tools.local.use_local_build(); print(os.environ['LOCAL_KERNELS'])"
    assert last_line(python("-c", script, cwd=toy.root, env=before)) == after.format(root=toy.root)


CUDA_13 = Cuda(Path("nvcc"), "", (13, 0), (75, 80, 86, 89, 90, 100, 120, 121), (), ())
CUDA_12_6 = replace(CUDA_13, version=(12, 6), archs=(75, 80, 86, 89, 90))


@pytest.mark.parametrize(
    ("capabilities", "minver", "cuda", "arch", "codes"),
    [
        ("8.0 12.0+PTX", (0, 0), CUDA_13, None, "sm_80 sm_120 compute_120"),
        ("8.0 12.0+PTX", (0, 0), CUDA_12_6, None, "sm_80"),
        ("9.0a", (12, 8), CUDA_12_6, None, ""),
        ("8.0 9.0 12.0+PTX", (0, 0), CUDA_13, "90", "sm_90"),
        ("8.0 9.0 12.0+PTX", (0, 0), CUDA_13, "89", "sm_89"),
        ("8.0 9.0 12.0+PTX", (0, 0), CUDA_13, "100", ""),
        ("8.0 9.0 12.0+PTX", (0, 0), CUDA_13, "75-ptx", ""),
        ("8.0+PTX", (0, 0), CUDA_13, "121", "sm_121"),
        ("7.5 8.0", (0, 0), CUDA_13, "75-ptx", "compute_75"),
        ("9.0a", (0, 0), CUDA_13, "90", "sm_90a"),
        ("12.0a", (0, 0), CUDA_13, "121", ""),
    ],
)
def test_code_chosen_for_a_section(capabilities, minver, cuda, arch, codes):
    section = Section("kernel.any", "cuda", (), (), tuple(capabilities.split()), minver, (), ())
    targets = targets_of(section, cuda, arch and parse_arch_option(arch, cuda))
    assert [flag.split(",code=")[1] for target in targets for flag in target.gencode_flags] == codes.split()


def test_section_that_a_toolkit_cannot_build_must_ask_for_a_newer_one():
    section = Section("kernel.sm100", "cuda", (), (), ("10.0a",), (0, 0), (), ())
    with pytest.raises(BuildError, match=r"\[kernel.sm100\] .* no arch of CUDA 12.6: set its cuda-minver"):
        targets_of(section, CUDA_12_6, None)


@pytest.mark.parametrize(
    ("torch_cuda", "accepted"), [(None, True), ((13, 0), True), ((13, 2), True), ((12, 8), False)]
)
def test_toolkit_is_matched_to_torch_as_get_kernel_does(torch_cuda, accepted):
    assert Torch(Path(), "2.13.0", torch_cuda).accepts((13, 0)) == accepted
