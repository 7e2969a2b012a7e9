"""The package's layers, and what each may know."""

import ast
import re

import pytest

from tools import PROJECT_ROOT

PACKAGE = PROJECT_ROOT / "torch-ext" / "ltx_kernels"
MAY_IMPORT = {
    "dispatch": {"_ops"},
    "ops": {"_ops", "dispatch"},
    "patching": {"_ops", "dispatch", "ops"},
    "diagnostics": {"_ops", "dispatch", "ops"},
    "fused": {"dispatch", "ops", "patching"},
    "runtime": {"_ops", "dispatch", "ops", "patching", "fused"},
    "models": {"patching", "fused", "runtime"},
}
CHOICES = re.compile(
    r"kernel(?!_size)|gemm(?!a)|gemv|cublas|cudnn|cuda|wgmma|\bmma|tcgen|hopper|ampere|turing|blackwell|sm_?\d|"
    r"fp8|int8|e4m3|quantiz|quantis|(?<!double_)precision",
    re.IGNORECASE,
)


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            for alias in node.names:
                target = path.parents[node.level - 1].joinpath(*(node.module or "").split("."), alias.name)
                yield target.relative_to(PACKAGE).parts[0]


def test_every_folder_is_a_layer():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(MAY_IMPORT)


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports_go_one_way(layer):
    imported = {each for path in (PACKAGE / layer).rglob("*.py") for each in imported_layers(path)}
    assert imported - {layer} <= MAY_IMPORT[layer]


@pytest.mark.parametrize("path", sorted((PACKAGE / "models").rglob("*.py")), ids=lambda path: path.name)
def test_no_family_names_a_kernel_a_card_or_a_precision(path):
    assert not CHOICES.findall(path.read_text())


def test_every_op_that_the_runtime_names_exists(k):
    """Only a GPU calls them."""
    names = set(re.findall(r"\bops\.(\w+)\.default", (PACKAGE / "runtime" / "graphs.py").read_text()))
    assert names and all(hasattr(k._ops.ops, name) for name in names)
