"""What the models with joint attention share. The text's tokens come before the image's."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...fused import Activation, AttentionSpec, Modulation, Rope, add, call, linear, norm_modulate, qkv, value
from ...fused.streams import split
from .attention import QKV, to_out

NORMS, TEXT_NORMS = ("norm_q", "norm_k"), ("norm_added_q", "norm_added_k")
# For the image and the text; then the same after `fuse_qkv_projections`.
SPECS = AttentionSpec(QKV, NORMS), AttentionSpec(("add_q_proj", "add_k_proj", "add_v_proj"), TEXT_NORMS)
FUSED_SPECS = AttentionSpec(("to_qkv",), NORMS), AttentionSpec(("to_added_qkv",), TEXT_NORMS)


def rope_of_tokens(tables: Any, tokens: slice) -> Rope | None:
    """From FLUX's `[S, head_dim]` tables."""
    if tables is None:
        return None
    return Rope(tables[0][None, tokens, None], tables[1][None, tokens, None], tables[0].shape[1], True)


def joint_qkv(
    attn: Any, specs: tuple[AttentionSpec, AttentionSpec], image: Activation, text: Activation, head_dim: int,
    rope: Rope | None, text_rope: Rope | None,
) -> list[Tensor]:  # fmt: skip
    """Each stream's part is freed as soon as it has been copied."""
    own = qkv(attn, specs[0], image, head_dim=head_dim, rope=rope)
    added = qkv(attn, specs[1], text, head_dim=head_dim, rope=text_rope)
    return [torch.cat([added.pop(0), own.pop(0)], dim=1) for _ in range(3)]


def joint_out(attn: Any, attended: Activation, text_tokens: int) -> tuple[Activation, Activation]:
    """The image's update and the text's."""
    text, image = split(attended, text_tokens)
    return to_out(attn, image), linear(attn, attn.to_add_out, text)


def add_mlp(norm: Any, ff: Any, x: Activation, terms: list[Modulation]) -> Activation:
    shift, scale, gate = terms
    return add(x, call(ff, norm_modulate(norm, x, scale, shift)), gate)


def finish_stream(
    norm: Any, ff: Any, x: Activation, update: Activation, terms: list[Modulation]
) -> Activation:
    """Adds attention's update to the text or the image, and then the MLP's."""
    return add_mlp(norm, ff, add(x, update, terms[0]), terms[1:])


def saturate(x: Activation) -> Tensor:
    x, largest = value(x), torch.finfo(torch.float16).max
    return x.clamp(-largest, largest) if x.dtype == torch.float16 else x
