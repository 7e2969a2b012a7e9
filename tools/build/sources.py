"""A snapshot of the files that Nix would see, and which of them include which."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from .errors import BuildError
from .generated import REGISTRATION_HEADER
from .manifest import Manifest

_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include\b[ \t]*(?:["<]([^">\n]+)[">])?', re.MULTILINE)


class Sources:
    """Read once, so that an edit made during a build cannot end up cached under the old contents."""

    def __init__(self, root: Path, manifest: Manifest) -> None:
        self._root = root
        self.native = _read_listed_files(root, manifest)
        self.native["torch-ext/registration.h"] = REGISTRATION_HEADER.encode()
        self.python = _read_package(root, manifest)

    def reachable_from(self, source: str, include_dirs: Sequence[str]) -> dict[str, bytes]:
        """The source and every project header that it includes, under any `#if` and for any arch."""
        reached: dict[str, bytes] = {}
        pending = [source]
        while pending:
            path = pending.pop()
            if path in reached:
                continue
            reached[path] = self.native[path]
            for name in _INCLUDE.findall(reached[path]):
                if not name:  # `#include MACRO` could name any file.
                    return dict(self.native)
                if header := self._resolve(name.decode(), path, include_dirs):
                    pending.append(header)
        return reached

    def _resolve(self, name: str, includer: str, include_dirs: Sequence[str]) -> str | None:
        for folder in (posixpath.dirname(includer), *include_dirs):
            path = posixpath.normpath(posixpath.join(folder, name))
            if path in self.native:
                return path
            if (self._root / path).is_file():
                raise BuildError(f"{includer} includes {path}, which build.toml does not list")
        return None


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, contents in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents)


def _read_listed_files(root: Path, manifest: Manifest) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    for section in manifest.sections:
        for name in section.files:
            where = f"[{section.name}] in build.toml lists {name}"
            if name != posixpath.normpath(name) or name.startswith(("/", "../")):
                raise BuildError(f"{where}, which is not a plain path inside the project")
            if not (root / name).is_file():
                raise BuildError(f"{where}, which does not exist")
            if name.endswith(".cu") and name in files:
                raise BuildError(f"{where} again; a .cu file belongs to one section")
            files[name] = (root / name).read_bytes()
    return files


def _read_package(root: Path, manifest: Manifest) -> dict[str, bytes]:
    package = root / manifest.package_dir
    if not (package / "__init__.py").is_file():
        raise BuildError(f"{manifest.package_dir}/__init__.py does not exist")
    return {
        path.relative_to(package).as_posix(): path.read_bytes()
        for extension in manifest.python_extensions
        for path in package.rglob(f"*.{extension}")
    }
