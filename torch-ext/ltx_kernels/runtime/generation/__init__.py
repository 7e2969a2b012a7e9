"""The fast path of `generate()`: transformers runs its own loop, and each decoding step is one CUDA graph."""

from .method import install

__all__ = ["install"]
