"""The hatchling hook that fills the wheel, by the same code as `python -m tools.build`."""

import os
import site
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# hatchling loads this file by its path, outside any package.
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tools.build import BuildError
from tools.build.generated import ops_module_for_either_torch
from tools.build.manifest import parse_version, read_manifest
from tools.build.pipeline import BuildOptions, build_variants
from tools.build.sources import write_files
from tools.build.toolchain import find_torch, needs_nvcc_wheels


class WheelHook(BuildHookInterface):
    def dependencies(self) -> list[str]:
        """Asks for torch and nvcc, gigabytes between them, only where the machine has none to use."""
        options, groups = self._options(), self.metadata.config["dependency-groups"]
        torch = find_torch(options.site_dirs)
        needed = []
        if torch is None or parse_version(torch.release) < read_manifest(options.root).oldest_torch:
            needed += groups["torch"]
        if options.backend != "cpu" and needs_nvcc_wheels(options.site_dirs):
            needed += groups["nvcc"]
        return needed

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            sys.exit("error: there is no editable install; use `make build` and tools.local.load_kernels()")
        try:
            variants = build_variants(self._options())
        except BuildError as error:
            sys.exit(f"error: {error}")

        files = {name: text for variant in variants for name, text in variant.package_files().items()}
        if len(variants) > 1:
            ids = {variant.plan.backend: variant.plan.build_id for variant in variants}
            files["_ops.py"] = ops_module_for_either_torch(ids["cpu"], ids["cuda"])
        self._package = tempfile.TemporaryDirectory(prefix="wheel-")
        write_files(Path(self._package.name), files)

        build_data["force_include"][self._package.name] = variants[0].manifest.python_name
        build_data["pure_python"] = False
        build_data["tag"] = f"cp310-abi3-{sysconfig.get_platform().replace('-', '_')}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._package.cleanup()

    def _options(self) -> BuildOptions:
        return BuildOptions(
            root=Path(self.root),
            backend=os.environ.get("LTX_KERNELS_BACKEND") or None,
            arch=os.environ.get("LTX_KERNELS_ARCH") or None,
            site_dirs=_sites_outside_isolation(),
        )


def _sites_outside_isolation() -> tuple[str, ...]:
    """pip only hides the user's packages from sys.path; build and uv start an environment of their own."""
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        if prefix := os.environ.get(variable):
            folders += map(str, Path(prefix).glob("lib/python3*/site-packages"))
    return tuple(folders)
