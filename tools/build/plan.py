"""Turns the manifest into the compilations that one variant needs, and names the result."""

import hashlib
import os
import platform
from collections.abc import Mapping
from dataclasses import dataclass, replace

from . import flags
from .archs import Target, targets_of
from .errors import BuildError
from .generated import ops_module
from .manifest import Manifest, Section
from .sources import Sources
from .toolchain import Toolchain

_ID_MACRO = "TORCH_EXTENSION_NAME"
_COMPILED_SUFFIXES = (".cu", ".cpp", ".cc")


@dataclass(frozen=True)
class Unit:
    """One compilation. Nothing in it names a folder of the machine, so checkouts can share a cache."""

    backend: str
    source: str
    flags: tuple[str, ...]
    inputs: Mapping[str, bytes]
    tool_versions: str

    @property
    def is_cuda(self) -> bool:
        return self.source.endswith(".cu")

    @property
    def fingerprint(self) -> str:
        return _fingerprint(self.source, self.flags, sorted(self.inputs.items()), self.tool_versions)


@dataclass(frozen=True)
class VariantPlan:
    backend: str
    name: str
    build_id: str
    capabilities: tuple[str, ...]
    units: tuple[Unit, ...]


@dataclass(frozen=True)
class Planner:
    manifest: Manifest
    sources: Sources
    toolchain: Toolchain
    only_arch: Target | None
    cxx_standard: int

    def plan(self, backend: str) -> VariantPlan:
        units: dict[str, Unit] = {}
        capabilities: set[str] = set()
        for section, targets in self._sections(backend):
            for source in section.files:
                if source.endswith(_COMPILED_SUFFIXES) and source not in units:
                    units[source] = self._unit(backend, section, source, targets)
                    if units[source].is_cuda:
                        capabilities.update(target.capability for target in targets)
        if backend == "cuda" and not capabilities:
            raise BuildError("no section of build.toml has CUDA code for this arch and this nvcc")

        name = self._variant_name(backend)
        contents = _fingerprint(
            name,
            self.manifest,
            [unit.fingerprint for unit in units.values()],
            flags.link_flags(backend),
            sorted(self.sources.python.items()),
            ops_module(""),
        )
        build_id = f"_{self.manifest.python_name}_{backend}_{contents[:12]}"
        named_units = tuple(_with_id(unit, build_id) for unit in units.values())
        return VariantPlan(backend, name, build_id, tuple(sorted(capabilities)), named_units)

    def _sections(self, backend: str) -> list[tuple[Section, list[Target]]]:
        chosen: list[tuple[Section, list[Target]]] = []
        for section in self.manifest.sections:
            if section.backend == backend == "cuda" and self.toolchain.cuda:
                if targets := targets_of(section, self.toolchain.cuda, self.only_arch):
                    chosen.append((section, targets))
            elif section.backend in (None, backend):
                chosen.append((section, []))
        return chosen

    def _unit(self, backend: str, section: Section, source: str, targets: list[Target]) -> Unit:
        inputs = self.sources.reachable_from(source, section.include_dirs)
        versions = [platform.machine(), self.toolchain.host.identity, self.toolchain.torch.release]
        if backend == "cuda" and self.toolchain.cuda:
            versions.append(self.toolchain.cuda.identity)

        if not source.endswith(".cu"):
            own_flags = [*flags.cxx_flags(self.cxx_standard), *section.cxx_flags]
        elif targets:
            gencodes = [flag for target in targets for flag in target.gencode_flags]
            own_flags = [*flags.nvcc_flags(self.cxx_standard), *gencodes, *section.cuda_flags]
            # nvcc reads these itself.
            versions += [os.environ.get(name, "") for name in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")]
        else:
            raise BuildError(f"[{section.name}] in build.toml lists {source}, but is not a cuda section")
        own_flags += flags.defines(backend, self.manifest.stable_abi[backend])
        own_flags += [f"-I{folder}" for folder in section.include_dirs]
        return Unit(backend, source, tuple(own_flags), inputs, "\n".join(versions))

    def _variant_name(self, backend: str) -> str:
        device = backend
        if backend == "cuda" and self.toolchain.cuda:
            device = "cu{}{}".format(*self.toolchain.cuda.version)
        major, minor = self.manifest.stable_abi[backend]
        return f"torch-stable-abi{major}{minor}-{device}-{platform.machine()}-linux"


def _with_id(unit: Unit, build_id: str) -> Unit:
    """Every edit changes the id, so only the units that use it are told it."""
    code = (text for name, text in unit.inputs.items() if name != "torch-ext/registration.h")
    if any(_ID_MACRO.encode() in text for text in code):
        return replace(unit, flags=(*unit.flags, f"-D{_ID_MACRO}={build_id}"))
    return unit


def _fingerprint(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
