"""Builds the variants that the Hub builder would, from build.toml alone: `python -m tools.build`."""

from .errors import BuildError
from .flags import nvcc_command

__all__ = ["BuildError", "nvcc_command"]
