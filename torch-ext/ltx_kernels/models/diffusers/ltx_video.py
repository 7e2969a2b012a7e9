"""LTX-Video's transformer."""

from __future__ import annotations

import operator
import sys
from typing import Any

import torch
from torch import Tensor

from ...fused import Activation, AttentionSpec, add, call, call_linear, modulations, norm_modulate, qkv
from ...fused.pending_tables import PendingTables, rope_of_tables, without_repeats
from ...fused.qk_norm_rope import covers
from ...fused.sinusoids import tables_of_coords, tables_of_grid
from ...patching.guards import has_hooks
from ...patching.marks import mark_of
from ...patching.patch import RUN_STOCK, Family, patch
from ...runtime.blocks import run_blocks
from .attention import QKV, attend, attention_patch, has_stock_processor, mask_of_heads, to_out
from .layers import LAYERS

SOURCE = "diffusers.models.transformers.transformer_ltx"
INPUTS = "hidden_states encoder_hidden_states attention_mask image_rotary_emb"
SPEC = AttentionSpec(QKV, ("norm_q", "norm_k"), norms_span_heads=True)


@patch("tables in one launch, without duplicates", "dim theta base_num_frames base_height base_width")
def rotary_tables(
    self: Any, hidden_states: Tensor, num_frames: Any = None, height: Any = None, width: Any = None,
    rope_interpolation_scale: Any = None, video_coords: Any = None,
) -> Activation | None:  # fmt: skip
    if self.dim % 2 or has_hooks(self):  # a hook could change the tables in place
        return RUN_STOCK
    grid, scales, halves = [num_frames, height, width], rope_interpolation_scale, None
    extents = self.base_num_frames, self.base_height, self.base_width
    if video_coords is None and scales is None:
        halves = tables_of_grid(hidden_states, grid, (1, 1, 1), (1, 1, 1), self.dim // 2, self.theta)
    elif video_coords is None:
        scales = list(map(operator.mul, scales, (self.patch_size_t, self.patch_size, self.patch_size)))
        halves = tables_of_grid(hidden_states, grid, scales, extents, self.dim // 2, self.theta)
    elif video_coords.dim() == 3 and video_coords.device == hidden_states.device:
        halves = tables_of_coords(video_coords, extents, self.dim // 2, self.theta)
    if halves is None:
        tables = mark_of(self).stock(self, hidden_states, *grid, rope_interpolation_scale, video_coords)
        return without_repeats(tables)
    return PendingTables(list(halves), len(hidden_states if video_coords is None else video_coords))


@attention_patch(
    "q/k norm + RoPE, attention",
    f"{INPUTS} kwargs",
    "heads to_q to_k to_v norm_q norm_k to_out",
    LTXVideoAttnProcessor=f"attn {INPUTS}",
)
def attention(
    self: Any, hidden_states: Activation, encoder_hidden_states: Any = None, attention_mask: Any = None,
    image_rotary_emb: Any = None, **kwargs: Any,
) -> Activation | None:  # fmt: skip
    x, text = hidden_states, encoder_hidden_states
    rope = None if image_rotary_emb is None else rope_of_tables(image_rotary_emb)
    if kwargs or not has_stock_processor(self) or not (image_rotary_emb is None or covers(rope, x)):
        return RUN_STOCK
    query, key, values = qkv(self, SPEC, x, text, heads=self.heads, rope=rope)
    return to_out(self, attend(self, query, key, values, mask_of_heads(self, attention_mask, key)))


@patch("residual + norm + modulation", "norm1 attn1 norm2 attn2 ff scale_shift_table")
def block(
    self: Any, hidden_states: Activation, encoder_hidden_states: Tensor, temb: Tensor,
    image_rotary_emb: Any = None, encoder_attention_mask: Any = None,
) -> Activation:  # fmt: skip
    x, text, rope, mask = hidden_states, encoder_hidden_states, image_rotary_emb, encoder_attention_mask
    shift1, scale1, gate1, shift2, scale2, gate2 = modulations(temb, self.scale_shift_table)
    update = norm_modulate(self.norm1, x, scale1, shift1)
    update = call(self.attn1, hidden_states=update, encoder_hidden_states=None, image_rotary_emb=rope)
    x = add(x, update, gate1)
    update = call(self.attn2, x, encoder_hidden_states=text, image_rotary_emb=None, attention_mask=mask)
    x = add(x, update)
    update = call(self.ff, norm_modulate(self.norm2, x, scale2, shift2))
    return add(x, update, gate2)


@patch(
    "residuals carried into the next norm",
    "rope proj_in time_embed caption_projection transformer_blocks scale_shift_table norm_out proj_out "
    "gradient_checkpointing _gradient_checkpointing_func",
    study=lambda model: sys.modules[SOURCE].Transformer2DModelOutput,
    is_model=True,
)
def transformer(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, timestep: Tensor,
    encoder_attention_mask: Any, num_frames: Any = None, height: Any = None, width: Any = None,
    rope_interpolation_scale: Any = None, video_coords: Any = None, attention_kwargs: Any = None,
    return_dict: bool = True,
) -> Any:  # fmt: skip
    if self.gradient_checkpointing and torch.is_grad_enabled():  # the blocks' patches run under it
        return RUN_STOCK
    batch, mask = len(hidden_states), encoder_attention_mask
    rope = call(self.rope, hidden_states, num_frames, height, width, rope_interpolation_scale, video_coords)
    if mask is not None and mask.dim() == 2:
        mask = ((1 - mask.to(hidden_states.dtype)) * -10000.0)[:, None]
    tokens = [self.proj_in(hidden_states)]  # in a list, so that the first block can free them
    embeddings = self.time_embed(timestep.flatten(), batch_size=batch, hidden_dtype=tokens[0].dtype)
    temb, final_temb = [each.view(batch, -1, each.shape[-1]) for each in embeddings]
    text = self.caption_projection(encoder_hidden_states).view(batch, -1, tokens[0].shape[-1])

    inputs = {
        "encoder_hidden_states": text,
        "temb": temb,
        "image_rotary_emb": rope,
        "encoder_attention_mask": mask,
    }
    x = run_blocks(self, self.transformer_blocks, tokens.pop(), inputs)
    shift, scale = modulations(final_temb, self.scale_shift_table)
    sample = call_linear(self.proj_out, norm_modulate(self.norm_out, x, scale, shift))
    return mark_of(self).facts(sample=sample) if return_dict else (sample,)


FAMILY = Family(
    "LTX-Video",
    own={
        f"{SOURCE}.LTXVideoTransformer3DModel": transformer,
        f"{SOURCE}.LTXVideoTransformerBlock": block,
        f"{SOURCE}.LTXAttention": attention,
        f"{SOURCE}.LTXVideoRotaryPosEmbed": rotary_tables,
    },
    borrowed=LAYERS,
)
