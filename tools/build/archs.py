"""Decides which GPU code each section is compiled to."""

import re
from dataclasses import dataclass

from .errors import BuildError
from .manifest import Section
from .toolchain import Cuda


@dataclass(frozen=True)
class Target:
    arch: int
    suffix: str = ""  # "a" for an arch's own instructions, "f" for its family's
    machine_code: bool = True
    ptx: bool = False

    @property
    def capability(self) -> str:
        """As build.toml and metadata.json spell it."""
        return f"{self.arch // 10}.{self.arch % 10}{self.suffix}{'+PTX' if self.ptx else ''}"

    @property
    def gencode_flags(self) -> list[str]:
        name = f"{self.arch}{self.suffix}"
        kinds = ["sm"] * self.machine_code + ["compute"] * self.ptx
        return [f"-gencode=arch=compute_{name},code={kind}_{name}" for kind in kinds]

    def runs_on(self, arch: int) -> bool:
        if self.suffix == "a":
            return arch == self.arch
        same_family = arch // 10 == self.arch // 10
        return arch >= self.arch and (same_family or (self.ptx and not self.suffix))


def parse_arch_option(text: str, cuda: Cuda) -> Target:
    match = re.fullmatch(r"(\d+)(-ptx)?", text)
    if match is None or int(match[1]) not in cuda.archs:
        known = ", ".join(map(str, cuda.archs))
        raise BuildError(f"bad arch {text!r}: give NN or NN-ptx, where NN is one of {known}")
    return Target(int(match[1]), machine_code=not match[2], ptx=bool(match[2]))


def targets_of(section: Section, cuda: Cuda, only: Target | None) -> list[Target]:
    """Empty if the section asks for a newer toolkit, or if the section cannot serve `only`."""
    if cuda.version < section.cuda_minver:
        return []
    listed = [_parse_capability(text, section) for text in section.capabilities]
    listed = listed or [Target(arch) for arch in cuda.archs]
    if only is None:
        known = [target for target in listed if target.arch in cuda.archs]
        if not known:  # The Hub builder stops here too.
            release = "{}.{}".format(*cuda.version)
            raise BuildError(
                f"[{section.name}] in build.toml has no arch of CUDA {release}: set its cuda-minver"
            )
        return known
    serving = [target for target in listed if target.runs_on(only.arch)]
    if not serving:
        return []
    closest = max(serving, key=lambda target: (target.arch, target.suffix))
    return [Target(only.arch, closest.suffix, only.machine_code, only.ptx)]


def _parse_capability(text: str, section: Section) -> Target:
    match = re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", text)
    if match is None:
        raise BuildError(f"[{section.name}] in build.toml has the bad capability {text!r}")
    return Target(int(match[1] + match[2]), match[3], ptx=bool(match[4]))
