"""`make publish`, in a copy of the project, against a stand-in `nix` and a stand-in Hub."""

import json
import shlex
import shutil
import sys

import pytest

from tests.packaging.commands import run, skip_outside_ci
from tests.packaging.stand_in_builder import MANIFEST
from tests.packaging.stand_in_hub import TOKEN
from tools import PROJECT_ROOT

REPO_ID = "your-org/ltx-kernels"
OTHER_VARIANT = "torch-stable-abi210-cu118-x86_64-windows"


class Fork:
    def __init__(self, folder, hub, bundle):
        self.root, self.programs = folder / "fork", folder / "bin"
        self._hub, self._plan_file, self._log = hub, folder / "plan.json", folder / "nix.log"
        self.plan = {"bundle": str(bundle), "repos": str(hub.repos), "log": str(self._log)}
        self._log.touch()

        shutil.copytree(PROJECT_ROOT / "tools", self.root / "tools")
        for name in (".gitignore", "Makefile", "build.toml"):
            shutil.copy(PROJECT_ROOT / name, self.root)
        self.git("init")
        self.commit()

        # PATH is this folder alone, so no test can reach a real nix.
        self.programs.mkdir()
        for name in ("git", "make"):
            (self.programs / name).symlink_to(shutil.which(name))
        python = f"PYTHONPATH={shlex.quote(str(PROJECT_ROOT))} exec {shlex.quote(sys.executable)}"
        script = shlex.quote(str(PROJECT_ROOT / "tests/packaging/stand_in_nix.py"))
        (self.programs / "nix").write_text(f'#!/bin/sh\n{python} {script} "$@"\n')
        (self.programs / "nix").chmod(0o755)

    def git(self, *arguments):
        settings = ("user.name=test", "user.email=test@example.invalid", "commit.gpgsign=false")
        return run(
            "git", *(word for each in settings for word in ("-c", each)), *arguments, cwd=self.root
        ).stdout

    def commit(self):
        self.git("add", "--all")
        self.git("commit", "--no-verify", "--message", "Fork")

    def publish(self, *variables, check=True, **env):
        self._plan_file.write_text(json.dumps(self.plan))
        env = {**self._hub.environment, "HF_TOKEN": TOKEN, "STAND_IN_NIX": self._plan_file, **env}
        env["ARGS"] = "--left-by-an-outer-make"
        command = ("make", "publish", f"PYTHON={sys.executable}", *variables)
        result = run(*command, cwd=self.root, env={**env, "PATH": self.programs}, check=check)
        assert TOKEN not in result.stdout
        return result

    def error_of(self, *variables, **env):
        result = self.publish(*variables, check=False, **env)
        assert result.returncode != 0
        assert "Published" not in result.stdout
        return result.stdout[result.stdout.rindex("\nerror: ") :].removeprefix("\nerror: ")

    @property
    def calls(self):
        return [json.loads(line) for line in self._log.read_text().splitlines()]

    @property
    def subcommands(self):
        return [call["subcommand"] for call in self.calls]


@pytest.fixture
def fork(tmp_path, hub, bundle):
    if not shutil.which("git"):
        skip_outside_ci("needs git")
    return Fork(tmp_path, hub, bundle)


@pytest.mark.slow
def test_it_builds_uploads_and_loads_from_the_hub(fork, hub, bundle, k):
    # The README has people set this; it must not pass for the Hub.
    output = fork.publish(f"REPO={REPO_ID}", LOCAL_KERNELS=f"{REPO_ID}={bundle}").stdout
    assert f'Published: get_kernel("{REPO_ID}", version=1, trust_remote_code=True)' in output
    assert "warning" not in output
    assert any(name.endswith(f"/{k.__name__}.abi3.so") for name in hub.downloads())
    assert [(call["subcommand"], call["token"]) for call in fork.calls] == [("build", None), ("run", TOKEN)]
    assert "--private" not in fork.calls[1]["words"]
    assert f'get_kernel("{REPO_ID}", ' in (hub.repos / REPO_ID / "main/README.md").read_text()
    assert list(hub.repos.rglob("*.pyc")) == []
    assert fork.git("status", "--porcelain") == ""


@pytest.mark.slow
def test_build_toml_names_the_repo_and_a_login_gives_the_token(fork, hub):
    manifest = fork.root / "build.toml"
    manifest.write_text(manifest.read_text().replace(MANIFEST.repo_id, "me/my-kernels"))
    fork.commit()
    login = hub.environment["HF_HOME"] / "token"
    login.parent.mkdir(parents=True)
    login.write_text(TOKEN)
    leftover = hub.repos / "me/my-kernels/v1/build" / OTHER_VARIANT
    leftover.mkdir(parents=True)
    (leftover / "metadata.json").touch()

    output = fork.publish("ARGS=--private", HF_TOKEN="", REPO="not/this").stdout
    assert 'Published: get_kernel("me/my-kernels"' in output
    assert f"warning: v1 also holds {OTHER_VARIANT}" in output
    assert (fork.calls[1]["token"], fork.calls[1]["words"][-1]) == (TOKEN, "--private")


@pytest.mark.parametrize("repo", ["ltx-kernels", "kernels/me/ltx-kernels", "me/ltx..kernels"])
def test_bad_repo(fork, hub, repo):
    assert fork.error_of(f"REPO={repo}").startswith("REPO must be owner/name")
    assert (fork.calls, hub.requests) == ([], [])


def test_no_nix(fork):
    (fork.programs / "nix").unlink()
    assert fork.error_of(f"REPO={REPO_ID}").startswith("nix is not on PATH")


@pytest.mark.parametrize("name", ["build.toml", "new_kernel.cu"], ids=["edited", "untracked"])
def test_uncommitted_file(fork, name):
    with (fork.root / name).open("a") as file:
        file.write("\n")
    assert name in fork.error_of(f"REPO={REPO_ID}").partition("commit or remove these")[2]
    assert fork.calls == []


def test_no_git_checkout(fork):
    shutil.rmtree(fork.root / ".git")
    error = fork.error_of(f"REPO={REPO_ID}", GIT_CEILING_DIRECTORIES=fork.root.parent)
    assert error.startswith("the Hub builder needs a git checkout")


@pytest.mark.parametrize(
    ("token", "role", "repo", "message"),
    [
        ("", "write", REPO_ID, "HF_TOKEN is not set"),
        ("revoked", "write", REPO_ID, "HF_TOKEN could not be checked with the Hub: Invalid user token"),
        (TOKEN, "read", REPO_ID, "HF_TOKEN can only read"),
        (
            TOKEN,
            "write",
            "other/ltx-kernels",
            "REPO is other/ltx-kernels, but this token writes only under me, ",
        ),
    ],
    ids=["none", "revoked", "read-only", "other owner"],
)
def test_token_that_cannot_publish(fork, hub, token, role, repo, message):
    hub.account["auth"]["accessToken"]["role"] = role
    assert fork.error_of(f"REPO={repo}", HF_TOKEN=token).startswith(message)
    assert fork.calls == []


def test_fine_grained_token_is_left_for_the_upload_to_judge(fork, hub):
    hub.account["auth"]["accessToken"]["role"] = "fineGrained"
    fork.plan["fails"] = "build"
    fork.error_of("REPO=other/ltx-kernels")
    assert fork.subcommands == ["build"]


def test_failed_build(fork):
    fork.plan["fails"] = "build"
    assert fork.error_of(f"REPO={REPO_ID}").startswith("the Nix build failed, and nothing was uploaded")
    assert fork.subcommands == ["build"]


def test_build_with_no_variant(fork, bundle):
    for variant in bundle.glob("torch*"):
        shutil.rmtree(variant)
    assert fork.error_of(f"REPO={REPO_ID}").startswith("the Nix build made no variant")
    assert fork.subcommands == ["build"]


def edit_variants(bundle, appended_code="", **metadata):
    for path in bundle.glob("*/metadata.json"):
        kept = {key: value for key, value in json.loads(path.read_text()).items() if key != "digest"}
        path.write_text(json.dumps(kept | metadata))
        with path.with_name("__init__.py").open("a") as file:
            file.write(appended_code)


@pytest.mark.slow
@pytest.mark.parametrize("code", ["raise ImportError", "rmsnorm = lambda x, *_: x"], ids=["import", "result"])
def test_broken_build_is_not_uploaded(fork, bundle, code):
    edit_variants(bundle, code)
    assert fork.error_of(f"REPO={REPO_ID}").startswith("the build does not work on this machine")
    assert fork.subcommands == ["build"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"fails": "run"}, f"the upload failed, and {REPO_ID} may hold a part of it"),
        ({"loses": "v1/build/*/*.so"}, "of its files are not there, such as torch-stable-abi"),
        ({"damages": "v1/build/*/layers.py"}, "what get_kernel finds there does not work"),
    ],
    ids=["refused", "file lost", "file damaged"],
)
def test_failed_upload(fork, fault, message):
    fork.plan |= fault
    assert message in fork.error_of(f"REPO={REPO_ID}")


@pytest.mark.slow
def test_hub_that_serves_another_build(fork, bundle, tmp_path, k):
    older = shutil.copytree(bundle, tmp_path / "older")
    edit_variants(older, id="_older")
    fork.plan["uploads_instead"] = str(older)
    assert f"get_kernel takes _older from there, not {k.__name__}" in fork.error_of(f"REPO={REPO_ID}")
