"""What can be known to fail before the long build starts."""

import re
import shutil
import subprocess
import sys

from huggingface_hub import HfApi, get_token
from huggingface_hub.utils import validate_repo_id

from .. import PROJECT_ROOT
from .errors import PublishError


def check_repo_id(repo_id: str) -> None:
    problem = f"REPO must be owner/name, as in your-org/ltx-kernels, got {repo_id!r}"
    if not re.fullmatch(r"[\w.-]+/[\w.-]+", repo_id, re.ASCII):
        raise PublishError(problem)
    try:
        validate_repo_id(repo_id)
    except ValueError as error:
        raise PublishError(f"{problem}: {error}") from error


def check_machine() -> None:
    if sys.platform != "linux":
        raise PublishError("publishing needs Linux: elsewhere the Hub builder makes no CUDA variant")
    for program in ("git", "nix"):
        if shutil.which(program) is None:
            raise PublishError(
                f"{program} is not on PATH; docs/contributing/publishing.md says what to install"
            )


def check_committed() -> None:
    """Nix does not see untracked files, and get_kernel warns of a build that had uncommitted ones."""
    command = ["git", "status", "--porcelain", "--untracked-files=normal"]
    status = subprocess.run(command, cwd=PROJECT_ROOT, capture_output=True, text=True, check=False)
    if status.returncode != 0:
        raise PublishError(f"the Hub builder needs a git checkout: {status.stderr.strip()}")
    if status.stdout:
        raise PublishError(f"a release is built from a commit, so commit or remove these:\n{status.stdout}")


def find_token(repo_id: str) -> str:
    token = get_token()
    if not token:
        raise PublishError("HF_TOKEN is not set, and `hf auth login` has stored no token")
    try:
        account = HfApi().whoami(token=token)
    except Exception as error:  # The types differ between releases of huggingface_hub.
        raise PublishError(f"HF_TOKEN could not be checked with the Hub: {error}") from error

    role = account.get("auth", {}).get("accessToken", {}).get("role")
    if role == "read":
        raise PublishError("HF_TOKEN can only read; publishing needs a token that can write")
    owners = [account["name"], *(organization["name"] for organization in account.get("orgs", ()))]
    # A fine-grained token's rights are given repository by repository, so only the upload can tell.
    if role != "fineGrained" and repo_id.split("/")[0].lower() not in map(str.lower, owners):
        raise PublishError(
            f"REPO is {repo_id}, but this token writes only under {', '.join(owners)}: "
            "pass REPO=owner/name, or set repo-id in build.toml"
        )
    return token
