"""The only place that chooses between our kernels and a child's own call, and in which precision.

Each block takes child modules and activations, and always gives the right answer. Most return a `Pending`, so
that the next block can fold the work into its kernel: a norm or attention is written in 8 bits if the GEMM
that reads it takes that, and a GEMM adds the residual that `add` brings.
"""

from ..patching.pending import Activation, like, release, value
from .attention import AttentionSpec, CausalMask, attention, eager_attention, qkv
from .children import call
from .context import project_heads
from .fp32 import modulations_in_fp32, norm_in_fp32
from .linear import call_linear, linear, linear_of_joined
from .mlp import activate, geglu, glu
from .norm_modulate import NormSpec, add_normed, norm, norm_modulate
from .qk_norm_rope import Rope
from .residual import Modulation, add, add_scaled, handed_over, modulations, per_sample

__all__ = [
    "Activation",
    "AttentionSpec",
    "CausalMask",
    "Modulation",
    "NormSpec",
    "Rope",
    "activate",
    "add",
    "add_normed",
    "add_scaled",
    "attention",
    "call",
    "call_linear",
    "eager_attention",
    "geglu",
    "glu",
    "handed_over",
    "like",
    "linear",
    "linear_of_joined",
    "modulations",
    "modulations_in_fp32",
    "norm",
    "norm_in_fp32",
    "norm_modulate",
    "per_sample",
    "project_heads",
    "qkv",
    "release",
    "value",
]
