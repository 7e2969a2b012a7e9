"""Activations and gated activations."""

from __future__ import annotations

from torch import Tensor

from . import checks, unchecked


def _is_tanh(approximate: str) -> bool:
    checks.one_of("approximate", approximate, ("none", "tanh"))
    return approximate == "tanh"


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """As `torch.nn.functional.gelu`; `approximate` is "none" or "tanh"."""
    checks.floating("x", x)
    return unchecked.gelu(x, _is_tanh(approximate))


def geglu(x: Tensor, approximate: str = "none") -> Tensor:
    """`[..., 2H] -> [..., H]`: the first half times the GELU of the second, as in diffusers."""
    checks.floating("x", x, min_dims=1)
    if x.shape[-1] % 2:
        raise ValueError(f"x must have an even last dimension, got shape {tuple(x.shape)}")
    return unchecked.geglu(x, _is_tanh(approximate))


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, for two tensors of one shape and dtype."""
    checks.floating("gate", gate)
    checks.twin("up", up, gate)
    return unchecked.swiglu(gate, up)
