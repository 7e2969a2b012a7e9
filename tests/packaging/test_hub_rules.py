"""What the Hub builder demands of the sources, checked without Nix's store or the network."""

import ast
import json
import os
import re
import shutil
import sys

import pytest
import yaml

from tests.packaging.commands import run
from tests.packaging.stand_in_builder import fill_card
from tools import PROJECT_ROOT
from tools.build.manifest import read_manifest
from tools.build.sources import Sources, write_files

MANIFEST = read_manifest(PROJECT_ROOT)
PACKAGE = PROJECT_ROOT / MANIFEST.package_dir
MODULES = sorted(PACKAGE.rglob("*.py"))
LISTED = {name for section in MANIFEST.sections for name in section.files}
ADDED_AFTER_PYTHON_39 = {"annotationlib", "compression", "tomllib"}
REGISTERING_DECORATORS = {
    "custom_op",
    "register_fake",
    "register_kernel",
    "register_torch_dispatch",
    "register_vmap",
    "triton_op",
}

# It takes the real function's arguments, and reads the project as the real one starts by doing.
STAND_IN_BUILDER = """
{
  outputs = _: {
    packages.x86_64-linux.kernel-builder = "/builder";
    lib.genKernelFlakeOutputs = { path, self }: {
      seen = rec {
        toml = builtins.fromTOML (builtins.readFile (path + "/build.toml"));
        sections = [ toml.torch ] ++ builtins.attrValues toml.kernel;
        listed = builtins.concatMap (section: section.src) sections;
        missing = builtins.filter (name: !builtins.pathExists (path + "/${name}")) listed;
        isFlake = self ? outPath;
        uploader = self.apps.x86_64-linux.kernel-builder;
      };
    };
  };
}
"""


def nodes_of_package():
    for path in MODULES:
        for node in ast.walk(ast.parse(path.read_text(), str(path), feature_version=(3, 9))):
            yield path.relative_to(PACKAGE), node


def called_name(node):
    return ast.unparse(node.func).split(".")[-1] if isinstance(node, ast.Call) else None


def test_package_is_python_39_and_imports_only_torch_and_itself():
    allowed = (sys.stdlib_module_names - ADDED_AFTER_PYTHON_39) | {"torch"}
    faults = []
    for path, node in nodes_of_package():
        if isinstance(node, ast.Import):
            is_allowed = all(alias.name.split(".")[0] in allowed for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            is_allowed = node.level <= len(path.parts) if node.level else node.module.split(".")[0] in allowed
        else:
            continue
        if not is_allowed:
            faults.append(f"{path}:{node.lineno}: {ast.unparse(node)}")
    assert MODULES
    assert faults == []


def test_registering_decorators_name_their_op_through_the_prefix():
    faults = [
        f"{path}:{decorator.lineno}"
        for path, node in nodes_of_package()
        for decorator in getattr(node, "decorator_list", ())
        if called_name(decorator) in REGISTERING_DECORATORS
        and decorator.args
        and called_name(decorator.args[0]) != "add_op_namespace_prefix"
    ]
    assert faults == []


def test_every_native_file_is_listed():
    in_tree = {
        path.relative_to(PROJECT_ROOT).as_posix()
        for folder in ("kernel_src", "torch-ext")
        for path in (PROJECT_ROOT / folder).rglob("*")
        if path.suffix in {".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".inl"}
    }
    assert in_tree == LISTED


def test_generated_module_is_not_in_the_tree():
    assert not (PACKAGE / "_ops.py").exists()


def test_real_parser_reads_the_manifest_as_we_do():
    from kernels._rust import Build

    general = Build.open(PROJECT_ROOT).general
    assert {str(backend) for backend in general.backends} == set(MANIFEST.backends) == {"cpu", "cuda"}


def test_every_backend_has_a_kernel_section():
    assert {section.backend for section in MANIFEST.sections} >= set(MANIFEST.backends)


def test_cuda_sections_keep_their_statics_to_themselves():
    """The builder gives this flag to .cpp files only.

    Without it, two builds in one process share `launch`'s record of which kernels are set up, and the second
    launches without its shared memory.
    """
    cuda_sections = [section for section in MANIFEST.sections if section.backend == "cuda"]
    assert [each.name for each in cuda_sections if "-Xcompiler=-fno-gnu-unique" not in each.cuda_flags] == []


def test_card_is_filled(k):
    _, header, text = fill_card((PROJECT_ROOT / "CARD.md").read_text()).split("---\n", 2)
    assert yaml.safe_load(header).items() >= {"library_name": "kernels", "license": "apache-2.0"}.items()
    assert f'get_kernel("{MANIFEST.repo_id}", version={MANIFEST.version}, trust_remote_code=True)' in text
    listed = set(re.findall(r"^- `(\w+)`$", text, re.MULTILINE))
    assert listed == {*k.__all__, *k.layers.__all__} - {"layers"}


def test_flake_pins_the_builder_to_the_commit_that_is_locked():
    pin = re.search(r'"github:huggingface/kernels/([0-9a-f]{40})"', (PROJECT_ROOT / "flake.nix").read_text())
    locked = json.loads((PROJECT_ROOT / "flake.lock").read_text())["nodes"]["kernel-builder"]
    assert locked["original"]["rev"] == locked["locked"]["rev"] == pin[1]


@pytest.mark.skipif(not shutil.which("nix") and not os.environ.get("CI"), reason="needs nix")
def test_flake_hands_the_project_to_the_builder(tmp_path):
    files = Sources(PROJECT_ROOT, MANIFEST).native
    files |= {name: (PROJECT_ROOT / name).read_bytes() for name in ("build.toml", "flake.nix")}
    write_files(tmp_path / "project", files)
    write_files(tmp_path / "builder", {"flake.nix": STAND_IN_BUILDER.encode()})

    result = run(
        *("nix", "--extra-experimental-features", "nix-command flakes", "--store", tmp_path / "store"),
        *("eval", "--offline", "--json", "--no-write-lock-file", "--option", "flake-registry", ""),
        *("--override-input", "kernel-builder", f"path:{tmp_path}/builder", f"path:{tmp_path}/project#seen"),
        cwd=tmp_path,
        env={"XDG_CACHE_HOME": tmp_path / "cache"},
    )
    seen = json.loads(next(line for line in result.stdout.splitlines() if line.startswith("{")))
    assert seen["isFlake"]
    assert seen["uploader"] == {"type": "app", "program": "/builder/bin/kernel-builder"}
    assert seen["toml"]["general"]["edition"] == 6  # What the pinned builder reads.
    assert seen["toml"]["general"]["hub"]["repo-id"] == MANIFEST.repo_id
    assert (set(seen["listed"]), seen["missing"]) == (LISTED, [])
