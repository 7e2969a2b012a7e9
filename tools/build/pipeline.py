"""The steps of a build, in order: read, find the tools, plan, compile, link, install."""

import os
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

from .. import PROJECT_ROOT
from . import ninja_build
from .archs import parse_arch_option
from .errors import BuildError
from .manifest import Manifest, parse_version, read_manifest
from .plan import plan_variant
from .sources import Sources
from .toolchain import Cuda, Toolchain, find_toolchain
from .variant import Variant, install


@dataclass(frozen=True)
class BuildOptions:
    root: Path = PROJECT_ROOT
    backend: str | None = None
    arch: str | None = None
    first_archs: bool = False  # Each section for the first arch that it lists: every source, in less time.
    cuda: Cuda | None = None  # Instead of the toolkit that suits torch.
    jobs: int | None = None
    verbose: bool = False
    cxx_standard: int = 17  # The Hub builder takes 20 from torch 2.12 on.
    site_dirs: tuple[str, ...] = ()


def cache_dir(root: Path) -> Path:
    return Path(os.environ.get("LTX_KERNELS_CACHE") or root / ".cache").absolute()


def build_variants(options: BuildOptions) -> list[Variant]:
    manifest = read_manifest(options.root)
    if options.first_archs:
        sections = (replace(section, capabilities=section.capabilities[:1]) for section in manifest.sections)
        manifest = replace(manifest, sections=tuple(sections))
    backends = _choose_backends(manifest, options)
    sources = Sources(options.root, manifest)
    toolchain = find_toolchain(with_cuda="cuda" in backends and not options.cuda, site_dirs=options.site_dirs)
    _check_torch(toolchain, manifest)
    if options.cuda:
        toolchain = replace(toolchain, cuda=options.cuda)
    only = parse_arch_option(options.arch, toolchain.cuda) if options.arch and toolchain.cuda else None

    plans = [
        plan_variant(each, manifest, sources, toolchain, only, options.cxx_standard) for each in backends
    ]
    jobs = options.jobs or len(os.sched_getaffinity(0))
    binaries = ninja_build.build(cache_dir(options.root) / "ninja", sources, plans, jobs, options.verbose)
    return [
        Variant(manifest, plan, sources.python, binary) for plan, binary in zip(plans, binaries, strict=True)
    ]


def build_into(out: Path, options: BuildOptions) -> None:
    start = time.monotonic()
    for variant in build_variants(options):
        try:
            state = "Built" if install(variant, out) else "Up to date:"
        except OSError as error:
            raise BuildError(f"cannot write to {out}: {error}") from error
        facts = ", ".join([f"{len(variant.binary) / 1e6:.1f} MB", *variant.plan.capabilities])
        print(f"{state} {os.path.relpath(out / variant.plan.name)} ({facts})")
    print(f"Finished in {time.monotonic() - start:.1f} s")


def _choose_backends(manifest: Manifest, options: BuildOptions) -> tuple[str, ...]:
    if options.backend and options.backend not in manifest.backends:
        raise BuildError(f"bad backend {options.backend!r}: build.toml has {', '.join(manifest.backends)}")
    backends = (options.backend,) if options.backend else manifest.backends
    if options.arch and "cuda" not in backends:
        raise BuildError("an arch can be chosen only for the cuda backend")
    return backends


def _check_torch(toolchain: Toolchain, manifest: Manifest) -> None:
    torch, cuda = toolchain.torch, toolchain.cuda
    major, minor = manifest.oldest_torch
    if parse_version(torch.release) < (major, minor):
        raise BuildError(f"the build needs torch {major}.{minor} or newer, and found {torch.release}")
    if cuda and torch.cuda and not torch.accepts(cuda.version):
        print(
            "warning: nvcc is CUDA {}.{} and torch is built for {}.{}, ".format(*cuda.version, *torch.cuda)
            + "so get_kernel will pass over this variant; point CUDA_HOME at a toolkit that matches torch",
            file=sys.stderr,
        )
