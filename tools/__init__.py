"""The build without Nix, and the loader for what it builds."""

from pathlib import Path

PROJECT_ROOT = Path(__file__).resolve().parent.parent
