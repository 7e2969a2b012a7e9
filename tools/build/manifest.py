"""Reads build.toml."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .errors import BuildError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Version = tuple[int, int]


@dataclass(frozen=True)
class Section:
    """`[torch]`, which is part of every backend, or one `[kernel.*]`."""

    name: str
    backend: str | None
    files: tuple[str, ...]
    include_dirs: tuple[str, ...]
    capabilities: tuple[str, ...]
    cuda_minver: Version
    cuda_flags: tuple[str, ...]
    cxx_flags: tuple[str, ...]


@dataclass(frozen=True)
class Manifest:
    name: str
    version: int
    license: str
    repo_id: str
    backends: tuple[str, ...]
    python_depends: tuple[str, ...]
    python_extensions: tuple[str, ...]
    stable_abi: dict[str, Version]
    sections: tuple[Section, ...]

    @property
    def python_name(self) -> str:
        return self.name.replace("-", "_")

    @property
    def oldest_torch(self) -> Version:
        return max(self.stable_abi.values())

    @property
    def package_dir(self) -> str:
        return f"torch-ext/{self.python_name}"


def parse_version(text: str) -> Version:
    major, minor = text.split(".")[:2]
    return int(major), int(minor)


def read_manifest(root: Path) -> Manifest:
    path = root / "build.toml"
    try:
        return _parse_manifest(tomllib.loads(path.read_text(encoding="utf-8")))
    except KeyError as error:
        raise BuildError(f"{path} lacks the key {error}") from error
    except (OSError, ValueError) as error:
        raise BuildError(f"cannot read {path}: {error}") from error


def _parse_manifest(toml: dict[str, Any]) -> Manifest:
    general, binding = toml["general"], toml["torch"]
    abi = binding["stable-abi"]
    if isinstance(abi, str):
        abi = dict.fromkeys(general["backends"], abi)
    kernels = [
        _parse_section(f"kernel.{name}", table["language"].removeprefix("cpp-"), table)
        for name, table in toml["kernel"].items()
    ]
    return Manifest(
        name=general["name"],
        version=general["version"],
        license=general["license"],
        repo_id=general["hub"]["repo-id"],
        backends=tuple(general["backends"]),
        python_depends=tuple(general.get("python-depends", ())),
        python_extensions=tuple(binding.get("pyext", ("py", "pyi"))),
        stable_abi={backend: parse_version(abi[backend]) for backend in general["backends"]},
        sections=(_parse_section("torch", None, binding), *kernels),
    )


def _parse_section(name: str, backend: str | None, table: dict[str, Any]) -> Section:
    return Section(
        name=name,
        backend=backend,
        files=tuple(table["src"]),
        include_dirs=tuple(table.get("include", ())),
        capabilities=tuple(table.get("cuda-capabilities", ())),
        cuda_minver=parse_version(table.get("cuda-minver", "0.0")),
        cuda_flags=tuple(table.get("cuda-flags", ())),
        cxx_flags=tuple(table.get("cxx-flags", ())),
    )
