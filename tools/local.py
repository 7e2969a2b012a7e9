"""Loads the local build through `get_kernel`, the way users load the published one."""

import os
from pathlib import Path
from types import ModuleType

from . import PROJECT_ROOT
from .build.manifest import read_manifest

_MANIFEST = read_manifest(PROJECT_ROOT)
REPO_ID = _MANIFEST.repo_id


def use_local_build() -> Path:
    """Points LOCAL_KERNELS at the build, unless it already names this package, and returns the folder."""
    entries = [entry for entry in os.environ.get("LOCAL_KERNELS", "").split(":") if entry]
    for entry in reversed(entries):
        repo_id, _, named_folder = entry.partition("=")
        if repo_id == REPO_ID:
            return Path(named_folder)
    folder = Path(os.environ.get("LTX_KERNELS_BUILD") or PROJECT_ROOT / "build").absolute()
    # Under a CUDA torch, get_kernel takes the CPU variant only if it is given that variant's own folder.
    variants = [metadata.parent for metadata in folder.glob("*/metadata.json")]
    if len(variants) == 1 and "-cpu-" in variants[0].name:
        folder = variants[0]
    os.environ["LOCAL_KERNELS"] = ":".join([*entries, f"{REPO_ID}={folder}"])
    return folder


def load_kernels() -> ModuleType:
    # Imported late, so that REPO_ID does not cost an import of torch.
    from kernels import get_kernel

    folder = use_local_build()
    if not any(folder.rglob("metadata.json")):
        raise FileNotFoundError(f"there is no build of {REPO_ID} in {folder}: run `make build`")
    return get_kernel(REPO_ID, version=_MANIFEST.version, trust_remote_code=True)
