"""Reads the project's files, and writes folders of them."""

import contextlib
import fcntl
import os
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from .errors import BuildError
from .manifest import Manifest


class Sources:
    """Read once, so that the id, the binary and the package agree even if a file is edited meanwhile."""

    def __init__(self, root: Path, manifest: Manifest) -> None:
        package = root / manifest.package_dir
        if not (package / "__init__.py").is_file():
            raise BuildError(f"{manifest.package_dir}/__init__.py does not exist")
        modules = (path for suffix in manifest.python_extensions for path in package.rglob(f"*.{suffix}"))
        self.python = read_files(package, modules)

        own = Path(__file__).parent / "native"
        self.native = _read_listed_files(root, manifest) | {
            "torch-ext/registration.h": (own / "registration.h").read_bytes(),
            "torch-ext/build_id.cpp": (own / "build_id.cpp").read_bytes(),
        }
        # Nix would not see these. The compilers do, so that their depfiles can name the one to list.
        folders = {name.split("/")[0] for name in self.native}
        nearby = (
            path for name in folders for path in (root / name).rglob("*") if package not in path.parents
        )
        self.unlisted = {
            name: text for name, text in read_files(root, nearby).items() if name not in self.native
        }


def read_files(folder: Path, paths: Iterable[Path]) -> dict[str, bytes]:
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths if path.is_file()}


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, contents in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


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
            if name.endswith(".cu") and section.backend != "cuda":
                raise BuildError(f"{where}, but is not a cuda section")
            files[name] = (root / name).read_bytes()
    return files
