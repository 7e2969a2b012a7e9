"""Assembles a variant's files and puts them in the output folder."""

import base64
import hashlib
import json
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from .generated import ops_module
from .manifest import Manifest
from .plan import Plan
from .sources import locked, read_files, write_files


@dataclass(frozen=True)
class Variant:
    manifest: Manifest
    plan: Plan
    python_files: Mapping[str, bytes]
    binary: bytes

    def package_files(self) -> dict[str, bytes]:
        build_id = self.plan.build_id
        return {**self.python_files, "_ops.py": ops_module(build_id), f"{build_id}.abi3.so": self.binary}

    def hub_files(self) -> dict[str, bytes]:
        files = self.package_files()
        backend: dict[str, object] = {"type": self.plan.backend}
        if self.plan.capabilities:
            backend["archs"] = self.plan.capabilities
        hashes = {name: base64.b64encode(hashlib.sha256(files[name]).digest()).decode() for name in files}
        metadata = {
            "name": self.manifest.name,
            "id": self.plan.build_id,
            "version": self.manifest.version,
            "license": self.manifest.license,
            "python-depends": self.manifest.python_depends,
            "backend": backend,
            "digest": {"algorithm": "sha256", "files": dict(sorted(hashes.items()))},
        }
        return {**files, "metadata.json": (json.dumps(metadata, indent=2) + "\n").encode()}


def install(variant: Variant, out: Path) -> bool:
    """Makes `variant` the only one of its backend in `out`. Returns whether anything had to change."""
    files = variant.hub_files()
    destination = out / variant.plan.name
    with locked(out):
        # get_kernel could prefer a leftover from another CUDA release to this build.
        replaced = {folder for folder in out.glob("torch*") if _is_same_kind(folder, variant)}
        present = (path for path in destination.rglob("*") if path.parent.name != "__pycache__")
        if replaced == {destination} and read_files(destination, present) == files:
            return False
        if destination.exists():
            replaced.add(destination)
        # Renames leave the old binary intact for a process that has it loaded.
        with tempfile.TemporaryDirectory(prefix=".install-", dir=out) as scratch:
            write_files(Path(scratch, "new"), files)
            for folder in replaced:
                shutil.move(folder, scratch)
            Path(scratch, "new").rename(destination)
    return True


def _is_same_kind(folder: Path, variant: Variant) -> bool:
    try:
        metadata = json.loads((folder / "metadata.json").read_bytes())
        return (metadata["name"], metadata["backend"]["type"]) == (
            variant.manifest.name,
            variant.plan.backend,
        )
    except (OSError, ValueError, KeyError):
        return False
