"""Checks a build before its upload, and the Hub's copy after it."""

import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import HfApi

from .. import PROJECT_ROOT
from .errors import PublishError


def check_bundle(bundle: Path, repo_id: str, version: int) -> str:
    """Returns the id of the variant that this machine takes."""
    if not _variant_files(bundle) or not (bundle / "CARD.md").is_file():
        raise PublishError("the Nix build made no variant or no card, and nothing was uploaded")
    build_id = _load(repo_id, version, LOCAL_KERNELS=f"{repo_id}={bundle}")
    if build_id is None:
        raise PublishError("the build does not work on this machine, and nothing was uploaded")
    return build_id


def check_hub(bundle: Path, build_id: str, repo_id: str, version: int, empty_cache: Path) -> None:
    uploaded = f"the upload to {repo_id} finished, but"
    try:
        listed = HfApi().list_repo_files(repo_id, repo_type="kernel", revision=f"v{version}")
    except Exception as error:  # The types differ between releases of huggingface_hub.
        raise PublishError(f"{uploaded} its files cannot be listed: {error}") from error
    on_hub = {name.removeprefix("build/") for name in listed if name.startswith("build/")}
    built = _variant_files(bundle)
    if missing := sorted(built - on_hub):
        raise PublishError(f"{uploaded} {len(missing)} of its files are not there, such as {missing[0]}")

    # The uploader replaces variants of the same name only.
    if others := sorted(_variants_of(on_hub) - _variants_of(built)):
        print(f"warning: v{version} also holds {', '.join(others)}, of other builds", file=sys.stderr)

    loaded = _load(repo_id, version, KERNELS_CACHE=str(empty_cache))
    if loaded is None:
        raise PublishError(f"{uploaded} what get_kernel finds there does not work")
    if loaded != build_id:
        raise PublishError(f"{uploaded} get_kernel takes {loaded} from there, not {build_id}")


def _variant_files(bundle: Path) -> set[str]:
    variants = (metadata.parent for metadata in bundle.glob("*/metadata.json"))
    paths = (path for variant in variants for path in variant.rglob("*") if path.is_file())
    return {path.relative_to(bundle).as_posix() for path in paths}


def _variants_of(files: Iterable[str]) -> set[str]:
    return {name.split("/")[0] for name in files}


def _load(repo_id: str, version: int, **settings: str) -> str | None:
    """In a new process, since get_kernel would give back a module of the same id that it had loaded."""
    environment = {name: value for name, value in os.environ.items() if name != "LOCAL_KERNELS"}
    command = [sys.executable, "-B", "-m", "tools.publish.first_use", repo_id, str(version)]
    result = subprocess.run(
        command, cwd=PROJECT_ROOT, env=environment | settings, stdout=subprocess.PIPE, text=True, check=False
    )
    print(result.stdout, end="", flush=True)
    return result.stdout.split()[-1] if result.returncode == 0 else None
