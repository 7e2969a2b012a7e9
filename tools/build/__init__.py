"""Builds the variants that the Hub builder would, from build.toml alone: `python -m tools.build`."""

from .errors import BuildError
from .flags import nvcc_command
from .pipeline import BuildOptions, build_into, build_variants

__all__ = ["BuildError", "BuildOptions", "build_into", "build_variants", "nvcc_command"]
