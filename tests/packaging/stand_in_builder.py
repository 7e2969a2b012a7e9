"""What the Hub builder does with a project once it is compiled: the card, the bundle and the upload."""

import ast
import shutil

import jinja2

from tools import PROJECT_ROOT
from tools.build.manifest import read_manifest

MANIFEST = read_manifest(PROJECT_ROOT)
_WITHOUT_BYTECODE = shutil.ignore_patterns("__pycache__")


def _statements(module):
    return ast.parse((PROJECT_ROOT / MANIFEST.package_dir / module).read_text()).body


def fill_card(template):
    """With the builder's variables and its one option. It takes an unknown name for empty; this does not."""
    (exported,) = (
        ast.literal_eval(node.value)
        for node in _statements("__init__.py")
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__"
    )
    return jinja2.Template(template, trim_blocks=True, undefined=jinja2.StrictUndefined).render(
        repo_id=MANIFEST.repo_id,
        version=MANIFEST.version,
        license=MANIFEST.license.lower(),
        functions=[name for name in exported if name != "layers"],
        layers=[node.name for node in _statements("layers.py") if isinstance(node, ast.ClassDef)],
        has_benchmark=(PROJECT_ROOT / "benchmarks/benchmark.py").exists(),
        upstream=None,
        source=None,
    )


def write_bundle(build, bundle):
    for metadata in build.glob("*/metadata.json"):
        shutil.copytree(metadata.parent, bundle / metadata.parent.name, ignore=_WITHOUT_BYTECODE)
    shutil.copytree(PROJECT_ROOT / "benchmarks", bundle / "benchmarks", ignore=_WITHOUT_BYTECODE)
    (bundle / "CARD.md").write_text(fill_card((PROJECT_ROOT / "CARD.md").read_text()))


def upload(bundle, repo):
    """Variants of other names stay, as they do on the Hub."""
    branch = repo / f"v{MANIFEST.version}"
    for metadata in bundle.glob("*/metadata.json"):
        variant = branch / "build" / metadata.parent.name
        shutil.rmtree(variant, ignore_errors=True)
        shutil.copytree(metadata.parent, variant)
    for folder in (branch / "benchmarks", repo / "main"):
        folder.mkdir(exist_ok=True)
    for script in bundle.glob("benchmarks/benchmark*.py"):
        shutil.copyfile(script, branch / "benchmarks" / script.name)
    shutil.copyfile(bundle / "CARD.md", repo / "main/README.md")
