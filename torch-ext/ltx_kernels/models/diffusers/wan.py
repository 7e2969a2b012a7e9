"""The transformer of Wan 2.1 and 2.2, and VACE's blocks. VACE's own forward stays stock."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from ... import fused
from ...fused import Activation, AttentionSpec, add, call, linear, modulations_in_fp32, norm_modulate, value
from ...fused.patch_embedding import embed_patches
from ...fused.pending_tables import alternates_of, rope_of_pending_alternates
from ...fused.qk_norm_rope import covers, prepare_alternates
from ...patching.guards import has_hooks
from ...patching.marks import mark_of
from ...patching.patch import RUN_STOCK, Family, patch
from .attention import QKV, attend, attention_patch, has_stock_processor, to_out
from .layers import FP32_LAYER_NORM, LAYERS

SOURCE = "diffusers.models.transformers.transformer_wan"
INPUTS = "hidden_states encoder_hidden_states attention_mask rotary_emb"
BLOCK = "scale_shift_table norm1 attn1 norm2 attn2 norm3 ffn"
TEXT_TOKENS = 512  # in image-to-video, the context's other tokens are the image's
QUERY = AttentionSpec(("to_q",), ("norm_q",), True)
# For self-attention, the text and the image; then the same after `fuse_qkv_projections`.
NORMS = ("norm_q", "norm_k"), ("norm_k",), ("norm_added_k",)
SPECS, FUSED_SPECS = (
    [AttentionSpec(names, norms, True) for names, norms in zip(layers, NORMS)]
    for layers in ([QKV, QKV[1:], ("add_k_proj", "add_v_proj")], [("to_qkv",), ("to_kv",), ("to_added_kv",)])
)


@patch("tables without duplicates", "patch_size t_dim h_dim w_dim freqs_cos freqs_sin")
def rotary_tables(self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor] | None:
    if has_hooks(self):  # a hook could change the tables in place
        return RUN_STOCK
    return prepare_alternates(*mark_of(self).stock(self, hidden_states))


@attention_patch(
    "q/k norm, RoPE, attention",
    f"{INPUTS} kwargs",
    "heads add_k_proj norm_q norm_k norm_added_k to_out",
    WanAttnProcessor=f"attn {INPUTS}",
)
def attention(
    self: Any, hidden_states: Activation, encoder_hidden_states: Any = None, attention_mask: Any = None,
    rotary_emb: Any = None, **kwargs: Any,
) -> Activation | None:  # fmt: skip
    x, text, heads, has_image = hidden_states, encoder_hidden_states, self.heads, self.add_k_proj is not None
    if kwargs or not has_stock_processor(self) or (text is not None) != self.is_cross_attention:
        return RUN_STOCK
    own_spec, text_spec, image_spec = FUSED_SPECS if self.fused_projections else SPECS
    if text is None:
        rope = None if rotary_emb is None else rope_of_pending_alternates(rotary_emb, self.inner_dim // heads)
        if has_image or not (rotary_emb is None or covers(rope, x)):
            return RUN_STOCK
        query, key, values = fused.qkv(self, own_spec, x, heads=heads, rope=rope, is_last_use=True)
        return to_out(self, attend(self, query, key, values, attention_mask))
    if rotary_emb is not None or len(text) != x.shape[0] or (has_image and text.shape[1] <= TEXT_TOKENS):
        return RUN_STOCK
    (query,) = fused.project_heads(self, QUERY, x, heads, 1)
    prompt = text[:, -TEXT_TOKENS:] if has_image else text
    key, values = fused.project_heads(self, text_spec, prompt, heads, 2)
    if not has_image:
        return to_out(self, attend(self, query, key, values, attention_mask, has_all_keys=True))
    image_key, image_values = fused.project_heads(self, image_spec, text[:, :-TEXT_TOKENS], heads, 2)
    of_image = value(attend(self, query, image_key, image_values, None, has_all_keys=True))
    return to_out(self, value(attend(self, query, key, values, attention_mask, has_all_keys=True)) + of_image)


@patch("residual + norm + modulation", BLOCK)
def block(
    self: Any, hidden_states: Activation, encoder_hidden_states: Tensor, temb: Tensor, rotary_emb: Any
) -> Activation:
    # VACE leaves the tokens as columns, as its convolution wrote them.
    x = hidden_states.contiguous() if isinstance(hidden_states, Tensor) else hidden_states
    embedding = temb if temb.dim() == 4 else temb[:, None]
    shift1, scale1, gate1, shift2, scale2, gate2 = modulations_in_fp32(embedding, self.scale_shift_table[0])
    x = add(x, call(self.attn1, norm_modulate(self.norm1, x, scale1, shift1), None, None, rotary_emb), gate1)
    fused.release(hidden_states)
    x = add(x, call(self.attn2, fused.norm_in_fp32(self.norm2, x), encoder_hidden_states, None, None))
    return add(x, call(self.ffn, norm_modulate(self.norm3, x, scale2, shift2)), gate2)


@patch("residual + norm + modulation", f"proj_in {BLOCK} proj_out", linears="proj_in proj_out")
def vace_block(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, control_hidden_states: Tensor,
    temb: Tensor, rotary_emb: Any,
) -> tuple[Activation | None, Activation] | None:  # fmt: skip
    if temb.dim() != 3:
        return RUN_STOCK
    x: Activation = control_hidden_states
    if self.proj_in is not None:
        x = add(hidden_states.contiguous(), linear(self, self.proj_in, x))
    x = value(block.forward(self, x, encoder_hidden_states, temb, rotary_emb))
    return None if self.proj_out is None else linear(self, self.proj_out, x), x


@patch(
    "residuals carried into the next norm",
    "rope patch_embedding condition_embedder blocks scale_shift_table norm_out proj_out "
    "gradient_checkpointing _gradient_checkpointing_func",
    study=lambda model: sys.modules[SOURCE].Transformer2DModelOutput,
    is_model=True,
)
def transformer(
    self: Any, hidden_states: Tensor, timestep: Tensor, encoder_hidden_states: Tensor,
    encoder_hidden_states_image: Any = None, return_dict: bool = True, attention_kwargs: Any = None,
) -> Any:  # fmt: skip
    if self.gradient_checkpointing and torch.is_grad_enabled():  # the blocks' patches run under it
        return RUN_STOCK
    steps, rope = self.config.patch_size, alternates_of(self.rope, hidden_states)
    grid = [size // step for size, step in zip(hidden_states.shape[2:], steps)]
    x: Activation = embed_patches(self.patch_embedding, hidden_states)
    tokens, timestep = (timestep.shape[1], timestep.flatten()) if timestep.dim() == 2 else (None, timestep)
    final_temb, temb, text, image = self.condition_embedder(
        timestep, encoder_hidden_states, encoder_hidden_states_image, timestep_seq_len=tokens
    )
    temb, context = temb.unflatten(-1, (6, -1)), text if image is None else torch.cat([image, text], dim=1)
    for each in self.blocks:
        x = fused.handed_over(x)
        x = call(each, x, context, temb, rope)
    final_temb = final_temb.to(fused.like(x).device).reshape(len(final_temb), -1, 1, x.shape[-1])
    shift, scale = modulations_in_fp32(final_temb, self.scale_shift_table[0])
    patches = self.proj_out(value(norm_modulate(self.norm_out, x, scale, shift)))
    patches = patches.reshape(len(hidden_states), *grid, *steps, -1).permute(0, 7, 1, 4, 2, 5, 3, 6)
    sample = patches.reshape(*patches.shape[:2], *[size * step for size, step in zip(grid, steps)])
    return mark_of(self).facts(sample=sample) if return_dict else (sample,)


FAMILY = Family(
    "Wan",
    own={
        f"{SOURCE}.WanTransformer3DModel": transformer,
        f"{SOURCE}.WanTransformerBlock": block,
        f"{SOURCE}.WanAttention": attention,
        f"{SOURCE}.WanRotaryPosEmbed": rotary_tables,
        f"{SOURCE}_vace.WanVACETransformer3DModel": None,
        f"{SOURCE}_vace.WanVACETransformerBlock": vace_block,
    },
    borrowed={**LAYERS, "diffusers.models.normalization.FP32LayerNorm": FP32_LAYER_NORM},
)
