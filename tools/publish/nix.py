"""The two calls of Nix."""

import os
import subprocess
from pathlib import Path

from .. import PROJECT_ROOT
from .errors import PublishError


def build(link: Path) -> None:
    """Points `link` at the variants, the filled card and the benchmarks."""
    if not _nix("build", ".#bundle", "--print-build-logs", "--out-link", str(link), token=None):
        raise PublishError("the Nix build failed, and nothing was uploaded")


def upload(folder: Path, repo_id: str, token: str, private: bool) -> None:
    arguments = ["upload", str(folder), "--repo-id", repo_id, *["--private"] * private]
    if not _nix("run", ".#kernel-builder", "--", *arguments, token=token):
        raise PublishError(
            f"the upload failed, and {repo_id} may hold a part of it. "
            "Nix keeps the build, so running this again only uploads"
        )


def _nix(subcommand: str, *arguments: str, token: str | None) -> bool:
    environment = {name: value for name, value in os.environ.items() if name != "HF_TOKEN"}
    if token:
        environment["HF_TOKEN"] = token
    # A lock file that Nix had to update would make the tree dirty.
    nix = ["nix", "--extra-experimental-features", "nix-command flakes", subcommand, "--no-update-lock-file"]
    return subprocess.call([*nix, *arguments], cwd=PROJECT_ROOT, env=environment) == 0
