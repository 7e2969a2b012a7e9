"""Turns the manifest into the compile and link commands of one variant, and names the result."""

import hashlib
import platform
from dataclasses import dataclass

from . import flags
from .archs import Target, targets_of
from .errors import BuildError
from .manifest import Manifest
from .sources import Sources
from .toolchain import Toolchain


@dataclass(frozen=True)
class Unit:
    source: str
    command: tuple[str, ...]
    object: str  # In a folder named by the command, so that one arch's objects outlive another's build.


@dataclass(frozen=True)
class Plan:
    backend: str
    name: str
    build_id: str
    capabilities: tuple[str, ...]
    units: tuple[Unit, ...]
    linker: tuple[str, ...]
    link_flags: tuple[str, ...]


def plan_variant(
    backend: str, manifest: Manifest, sources: Sources, tools: Toolchain, only: Target | None, standard: int
) -> Plan:
    cuda = tools.cuda if backend == "cuda" else None
    abi = manifest.stable_abi[backend]
    shared = [*flags.defines(backend, abi), flags.NAME_DEFINE, *flags.system_include_flags(tools, backend)]
    versions = (platform.machine(), tools.host.identity, tools.torch.release, cuda and cuda.identity)
    cxx = [tools.host.path, *flags.cxx_flags(standard)]

    units: dict[str, Unit] = {}
    capabilities: set[str] = set()
    for section in manifest.sections:
        targets = targets_of(section, cuda, only) if cuda and section.backend == "cuda" else None
        if section.backend not in (None, backend) or targets == []:
            continue
        for source in section.files:
            if source.endswith(".cu") and cuda and targets:
                gencodes = [flag for target in targets for flag in target.gencode_flags]
                command = [*flags.nvcc(tools.host, cuda, standard), *gencodes, *section.cuda_flags]
                key = (*versions, flags.nvcc_environment())
                capabilities.update(target.capability for target in targets)
            elif source.endswith((".cpp", ".cc")):
                command, key = [*cxx, *section.cxx_flags], (*versions, [])
            else:
                continue
            command += [*shared, *(f"-I{folder}" for folder in section.include_dirs)]
            units.setdefault(source, Unit(source, tuple(command), f"../{_hash(command, key)}/{source}.o"))
    if cuda and not capabilities:
        raise BuildError("no section of build.toml has CUDA code for this arch and this nvcc")

    device = "cu{}{}".format(*cuda.version) if cuda else backend
    name = f"torch-stable-abi{abi[0]}{abi[1]}-{device}-{platform.machine()}-linux"
    link = tuple(flags.link_flags(cuda))
    contents = _hash(name, manifest, units, link, sorted((sources.native | sources.python).items()))
    build_id = f"_{manifest.python_name}_{backend}_{contents}"
    linker = (*cxx, *shared, *flags.build_id_flags(build_id))
    return Plan(backend, name, build_id, tuple(sorted(capabilities)), tuple(units.values()), linker, link)


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
