"""The fast path of `generate()`: transformers runs its own loop, and each decoding step is one CUDA graph.

method    runs in place of the model's `generate`
stand_in  what transformers' loop sees in place of the model
decoder   one call's steps
coverage  what the fast path covers, and the reasons for the rest
weights   reads what a step needs from the model
rotations RoPE for the steps ahead
cache     moves a transformers cache into fixed buffers
step      those buffers, and the launches of a step
"""

from .method import install, language_models

__all__ = ["install", "language_models"]
