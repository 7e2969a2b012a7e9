"""The command line, and the steps in order. docs/contributing/publishing.md describes them."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from .. import PROJECT_ROOT
from ..build import BuildError
from ..build.manifest import Manifest, read_manifest
from . import nix, preflight, verify
from .errors import PublishError


def publish(manifest: Manifest, repo_id: str, private: bool) -> None:
    _announce(f"Checking the checkout, and the right to write to {repo_id}")
    preflight.check_repo_id(repo_id)
    preflight.check_machine()
    preflight.check_committed()
    token = preflight.find_token(repo_id)

    with tempfile.TemporaryDirectory(prefix="publish-") as scratch:
        bundle, staged = Path(scratch, "bundle"), Path(scratch, "upload")
        _announce("Building with Nix")
        nix.build(bundle)
        _announce("Loading the build")
        build_id = verify.check_bundle(bundle, repo_id, manifest.version)

        _announce(f"Uploading to the branch v{manifest.version} of {repo_id}")
        shutil.copytree(bundle, staged, copy_function=shutil.copyfile)
        # The builder has filled the card from build.toml. Editing that file would make the build a dirty one.
        card = staged / "CARD.md"
        card.write_text(card.read_text(encoding="utf-8").replace(manifest.repo_id, repo_id), encoding="utf-8")
        nix.upload(staged, repo_id, token, private)

        _announce("Loading it from the Hub")
        verify.check_hub(bundle, build_id, repo_id, manifest.version, Path(scratch, "cache"))
    print(f'Published: get_kernel("{repo_id}", version={manifest.version}, trust_remote_code=True)')


def _announce(step: str) -> None:
    print(f"=== {step}", flush=True)


def main() -> int | str:
    parser = argparse.ArgumentParser(
        prog="python -m tools.publish", description="Build with Nix, upload to the Hub, and load from there."
    )
    parser.add_argument("--repo", help="owner/name on the Hub (default: the repo-id in build.toml)")
    parser.add_argument("--private", action="store_true", help="if the repository is new, make it private")
    args = parser.parse_args()
    try:
        manifest = read_manifest(PROJECT_ROOT)
        publish(manifest, manifest.repo_id if args.repo is None else args.repo, args.private)
    except (BuildError, PublishError) as error:
        return f"error: {error}"
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
