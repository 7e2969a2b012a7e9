"""The real project, built for every arch and installed the ways that users install it."""

import json
import os
import re
import shutil
import zipfile
from dataclasses import replace

import pytest

from tests.packaging.commands import last_line, needs_module, needs_nvcc, pip_install, python, run
from tools import PROJECT_ROOT
from tools.build import ninja_build
from tools.build.archs import Target, targets_of
from tools.build.manifest import read_manifest
from tools.build.pipeline import BuildOptions, build_into, cache_dir
from tools.build.plan import plan_variant
from tools.build.sources import Sources
from tools.build.toolchain import find_toolchain

pytestmark = [pytest.mark.slow, needs_nvcc]

SUPPORTED_ARCHS = {"7.5", "8.0", "8.6", "8.9", "9.0", "10.0", "12.0"}
SIZE_LIMIT_BYTES = 40_000_000
SHARED_CACHE = {"LTX_KERNELS_CACHE": cache_dir(PROJECT_ROOT)}

MAIN_JOB = """
import torch, transformers
import ltx_kernels

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
config = transformers.LlamaConfig(
    vocab_size=64, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4
)
model = transformers.LlamaForCausalLM(config).to(device).eval()
tokens = torch.randint(64, (2, 9), device=device)
with torch.no_grad():
    stock = model(tokens).logits
    ltx_kernels.patch(model, strict=True)
    with torch.profiler.profile() as profile:
        patched = model(tokens).logits
torch.testing.assert_close(patched, stock, rtol=1e-4, atol=1e-4)

backend = "cuda" if torch.version.cuda else "cpu"
assert any(event.name.startswith(f"_ltx_kernels_{backend}_") for event in profile.events())
print(ltx_kernels.__file__)
"""


@pytest.fixture(scope="module")
def full_build(tmp_path_factory):
    out = tmp_path_factory.mktemp("build")
    build_into(out, BuildOptions())
    return out


@pytest.fixture(scope="module")
def cuda_variant(full_build):
    (folder,) = full_build.glob("*-cu[0-9]*")
    return folder


@pytest.fixture(scope="module")
def wheel(full_build, tmp_path_factory):
    """Made from the sdist, so that a file missing there fails too."""
    out = tmp_path_factory.mktemp("dist")
    python("-m", "build", "--no-isolation", "--outdir", out, cwd=PROJECT_ROOT, env=SHARED_CACHE)
    (path,) = out.glob("*.whl")
    return path


def assert_main_job_runs(site, cwd):
    result = python("-c", MAIN_JOB, cwd=cwd, env={"PYTHONPATH": site})
    assert str(site / "ltx_kernels/__init__.py") in result.stdout


def test_every_arch_is_built(cuda_variant):
    archs = json.loads((cuda_variant / "metadata.json").read_text())["backend"]["archs"]
    assert {arch.removesuffix("+PTX") for arch in archs} >= SUPPORTED_ARCHS
    assert any(arch.endswith("+PTX") for arch in archs)


def test_build_is_within_the_size_limit(full_build):
    assert sum(path.stat().st_size for path in full_build.rglob("*") if path.is_file()) < SIZE_LIMIT_BYTES


def test_cuda_variant_loads_under_any_torch(cuda_variant):
    script = "from tools.local import load_kernels; print(load_kernels().__name__)"
    result = python("-c", script, cwd=PROJECT_ROOT, env={"LTX_KERNELS_BUILD": cuda_variant})
    assert last_line(result).startswith("_ltx_kernels_cuda_")


def test_binaries_keep_to_the_stable_abi(full_build):
    binaries = list(full_build.glob("*/*.so"))
    assert len(binaries) == 2
    for binary in binaries:
        needed = run("nm", "--dynamic", "--undefined-only", "--demangle", binary, cwd=full_build).stdout
        assert "aoti_torch_" in needed
        assert re.findall(r".*\b(?:at|c10|torch)::.*", needed) == []


@needs_module("kernel_abi_check")
def test_binaries_keep_to_the_abi_of_python_39(full_build):
    from kernel_abi_check import ObjectFile

    binaries = list(full_build.glob("*/*.so"))
    assert len(binaries) == 2
    for binary in binaries:
        # The checker reads the symbol table, so it passes any stripped binary.
        assert " U PyModule_Create2" in run("nm", "--undefined-only", binary, cwd=full_build).stdout
        assert ObjectFile(binary).check_python_abi("3.9") == []


@pytest.mark.skipif(bool(shutil.which("micromamba")), reason="test-old-cuda and test-new-cuda build as C++20")
def test_sources_compile_as_cxx20():
    """The Hub builder takes C++20 with a recent torch. One arch's PTX per file is enough to tell."""
    manifest, toolchain = read_manifest(PROJECT_ROOT), find_toolchain(with_cuda=True)
    sources = Sources(PROJECT_ROOT, manifest)
    cuda_sections = [section for section in manifest.sections if section.backend == "cuda"]
    archs = {
        target.arch for section in cuda_sections for target in targets_of(section, toolchain.cuda, None)[:1]
    }
    units = {}
    for arch in sorted(archs):
        ptx = Target(arch, machine_code=False, ptx=True)
        plan = plan_variant("cuda", manifest, sources, toolchain, ptx, standard=20)
        for unit in plan.units:
            units.setdefault(unit.source, unit)

    plan = replace(plan, units=tuple(units.values()))
    ninja_build.build(cache_dir(PROJECT_ROOT) / "ninja", sources, [plan], os.cpu_count(), verbose=False)
    assert set(units) >= {name for name in sources.native if name.endswith(".cu")}


def test_wheel_runs_the_main_job_outside_the_checkout(wheel, tmp_path):
    assert wheel.stat().st_size < SIZE_LIMIT_BYTES
    top_level = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {name for name in top_level if not name.endswith(".dist-info")} == {"ltx_kernels"}
    pip_install(tmp_path / "site", wheel, cwd=tmp_path)
    assert_main_job_runs(tmp_path / "site", tmp_path)


@pytest.mark.parametrize(("torch_cuda", "backend"), [(None, "cpu"), ("13.0", "cuda")])
def test_wheel_picks_the_binary_by_torch(wheel, tmp_path, torch_cuda, backend):
    zipfile.ZipFile(wheel).extractall(tmp_path)
    script = (
        f"import torch; torch.version.cuda = {torch_cuda!r}\n"
        "from ltx_kernels._ops import add_op_namespace_prefix; print(add_op_namespace_prefix('f'))"
    )
    assert last_line(python("-c", script, cwd=tmp_path)).startswith(f"_ltx_kernels_{backend}_")


@pytest.mark.skipif(not (PROJECT_ROOT / ".git").exists() or not shutil.which("git"), reason="needs git")
def test_git_url_installs_without_fetching_torch(full_build, tmp_path):
    url = f"git+{PROJECT_ROOT.as_uri()}"
    log = pip_install(tmp_path / "site", "--verbose", "--no-cache-dir", url, cwd=tmp_path, env=SHARED_CACHE)
    installed = [line for line in log.stdout.splitlines() if "Successfully installed" in line]
    assert any("hatchling" in line for line in installed)
    assert not any("torch" in line for line in installed)
    assert_main_job_runs(tmp_path / "site", tmp_path)
