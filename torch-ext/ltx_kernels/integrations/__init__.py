"""`patch` and `unpatch`, their machinery, and one file for each model family."""

from .patching import patch, unpatch

__all__ = ["patch", "unpatch"]
