"""The blocks of LTX-2.5's diffusion decoder. Its stages, its noise and its tiling stay stock."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ...fused import (
    Activation,
    AttentionSpec,
    Modulation,
    add,
    call,
    glu,
    like,
    linear,
    norm_modulate,
    qkv,
    value,
)
from ...fused.mlp import holds_hidden_whole
from ...fused.neighborhood import attention_in_boxes, covers_boxes, rope_of_grid
from ...patching.guards import bare_mark
from ...patching.patch import RUN_STOCK, Family, patch
from .attention import QKV, attention_patch, has_stock_processor
from .layers import LAYERS

SOURCE = "diffusers.models.autoencoders.ltx2_diffusion_decoder"
SPEC = AttentionSpec(QKV, ("norm_q", "norm_k"))


@patch("applied with the q/k norm", "rope_dim_split base")
def rope(self: Any, hidden_states: Tensor) -> None:
    return RUN_STOCK


def _is_covered(attn: Any, x: Activation) -> bool:
    processor = attn.processor
    return (
        has_stock_processor(attn)
        and processor._attention_backend in processor._SUPPORTED_BACKENDS
        and processor._parallel_config is None
        and len(x.shape) == 5
        and covers_boxes(like(x), attn.head_dim, x.shape[1:4], attn.kernel_size)
    )


def _block_mask(self: Any, hidden_states: Tensor) -> Any:
    """A stock processor that runs after all, and gets no mask, builds its own."""
    return None if _is_covered(self, hidden_states) else NotImplemented


@attention_patch(
    "q/k norm + RoPE, neighbourhood attention with no mask",
    "hidden_states block_mask",
    "heads head_dim kernel_size scale to_q to_k to_v norm_q norm_k rope to_out",
    LTX2VideoVaeNeighborhoodAttnProcessor="attn hidden_states block_mask",
    options={
        "reads": "processor kernel_size",
        "head_dim": None,
        "methods": {"build_block_mask": _block_mask},
    },
)
def attention(self: Any, hidden_states: Activation, block_mask: Any = None) -> Activation | None:
    if block_mask is not None or not _is_covered(self, hidden_states):
        return RUN_STOCK
    grid, scale = hidden_states.shape[1:4], self.scale
    if scale > 0 and all(bare_mark(each) for each in (self.norm_q, self.norm_k, self.rope)):
        frequencies = [
            self.rope._inv_freqs(each, like(hidden_states).device) for each in self.rope.rope_dim_split
        ]
        turn = rope_of_grid(grid, frequencies)
        heads = qkv(self, SPEC, hidden_states, head_dim=self.head_dim, rope=turn, is_last_use=True)
    else:
        heads, scale = [each.flatten(1, 3) for each in self.project_qkv(value(hidden_states))], 1.0
    return linear(self, self.to_out[0], attention_in_boxes(heads, grid, self.kernel_size, scale))


@patch("SwiGLU", "w_gate w_up w_down", linears="w_gate w_up w_down")
def mlp(self: Any, hidden_states: Activation) -> Activation | None:
    if not holds_hidden_whole([self.w_gate, self.w_up, self.w_down], hidden_states):
        return RUN_STOCK  # it goes through the tokens in tiles
    return linear(self, self.w_down, glu(self, self.w_gate, self.w_up, "silu", hidden_states))


@patch("residual + norm", "norm1 attn norm2 mlp")
def block(self: Any, hidden_states: Activation, block_mask: Any = None) -> Activation:
    x = add(hidden_states, call(self.attn, call(self.norm1, hidden_states), block_mask))
    return add(x, call(self.mlp, call(self.norm2, x)))


@patch(
    "residual + norm + modulation",
    "context_proj scale_shift_table num_mod_params norm1 attn norm2 mlp",
    linears="context_proj",
)
def diffusion_block(
    self: Any, hidden_states: Tensor, latent_context: Tensor, modulation: Any, block_mask: Any = None
) -> Activation:
    terms = [
        Modulation(modulation[index], self.scale_shift_table[index]) for index in range(self.num_mod_params)
    ]
    scale1, shift1, _, scale2, shift2, _, _ = terms
    x = add(hidden_states, linear(self, self.context_proj, latent_context))
    x = add(x, call(self.attn, norm_modulate(self.norm1, x, scale1, shift1), block_mask))
    return add(x, call(self.mlp, norm_modulate(self.norm2, x, scale2, shift2)))


FAMILY = Family(
    "LTX-2's diffusion decoder",
    own={
        f"{SOURCE}.LTX2VideoDiffusionDecoder3d": None,
        f"{SOURCE}.LTX2VideoVaeNABlock": block,
        f"{SOURCE}.LTX2VideoVaeDiffusionNABlock": diffusion_block,
        f"{SOURCE}.LTX2VideoVaeNeighborhoodAttention": attention,
        f"{SOURCE}.LTX2VideoVaeRotaryPosEmbed3D": rope,
        f"{SOURCE}.LTX2VideoVaeSwiGLU": mlp,
    },
    borrowed=LAYERS,
)
