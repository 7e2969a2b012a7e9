"""The blocks of Qwen-Image and its edit models. The model's own forward stays stock."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...fused import Activation, Modulation, add, call, norm_modulate, per_sample
from ...fused.qk_norm_rope import covers, prepare_complex, rope_of_complex
from ...patching.guards import has_hooks
from ...patching.marks import mark_of
from ...patching.patch import RUN_STOCK, Family, patch
from .attention import attend, attention_patch, has_stock_processor
from .joint import NORMS, SPECS, TEXT_NORMS, add_mlp, joint_out, joint_qkv, saturate
from .layers import FINAL_NORM, LAYERS

SOURCE = "diffusers.models.transformers.transformer_qwenimage"


@patch(
    "tables laid out once a step",
    "scale_rope",
    "video_fhw device max_txt_seq_len",
    "video_fhw max_txt_seq_len device",
)
def rotary_tables(self: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, ...] | None:
    if has_hooks(self):  # a hook could change the tables in place
        return RUN_STOCK
    return tuple([prepare_complex(each) for each in mark_of(self).stock(self, *args, **kwargs)])


@attention_patch(
    "q/k norm + RoPE, joint attention",
    "hidden_states encoder_hidden_states attention_mask cross_attention_kwargs",
    "heads inner_dim to_q to_k to_v add_q_proj add_k_proj add_v_proj norm_q norm_k norm_added_q norm_added_k "
    "to_out to_add_out",
    SOURCE,
    QwenDoubleStreamAttnProcessor2_0="attn hidden_states encoder_hidden_states encoder_hidden_states_mask "
    "attention_mask image_rotary_emb",
)
def attention(
    self: Any, hidden_states: Activation, encoder_hidden_states: Any = None, attention_mask: Any = None, *,
    encoder_hidden_states_mask: Any = None, image_rotary_emb: Any = None, **kwargs: Any,
) -> tuple[Activation, Activation] | None:  # fmt: skip
    image, text, mask = hidden_states, encoder_hidden_states, encoder_hidden_states_mask
    if kwargs or text is None or attention_mask is not None or not has_stock_processor(self):
        return RUN_STOCK
    if len(self.to_out) != 2 or any(self._modules.get(name) is None for name in NORMS + TEXT_NORMS):
        return RUN_STOCK
    head_dim, rope, text_rope = self.inner_dim // self.heads, None, None
    if image_rotary_emb is not None:
        rope, text_rope = [rope_of_complex(each, head_dim) for each in image_rotary_emb]
        if not covers(rope, image) or not covers(text_rope, text):
            return RUN_STOCK
    if mask is not None:
        mask = torch.cat([mask, mask.new_ones(image.shape[:2])], dim=1)[:, None, None]
    query, key, values = joint_qkv(self, SPECS, image, text, head_dim, rope, text_rope)
    return joint_out(self, attend(self, query, key, values, mask), text.shape[1])


def _modulations(vectors: Tensor, index: Tensor | None = None) -> list[Modulation]:
    """A shift, a scale and a gate, twice. A token whose index is not zero takes the batch's second half."""
    if index is None:
        return per_sample(*vectors.chunk(6, dim=-1))
    batch = len(vectors) // 2
    rows = torch.arange(batch, device=index.device)[:, None].add(index != 0, alpha=batch)
    return [Modulation(each) for each in torch.embedding(vectors, rows).chunk(6, dim=-1)]


@patch(
    "residual + norm + modulation",
    "img_mod img_norm1 img_norm2 img_mlp txt_mod txt_norm1 txt_norm2 txt_mlp attn zero_cond_t",
)
def block(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, encoder_hidden_states_mask: Any,
    temb: Tensor, image_rotary_emb: Any = None, joint_attention_kwargs: Any = None,
    modulate_index: Any = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    shift, scale, gate, *terms = _modulations(self.img_mod(temb), modulate_index)
    image = norm_modulate(self.img_norm1, hidden_states, scale, shift)
    shift, scale, text_gate, *text_terms = _modulations(
        self.txt_mod(temb.chunk(2)[0] if self.zero_cond_t else temb)
    )
    text = norm_modulate(self.txt_norm1, encoder_hidden_states, scale, shift)
    extras = {"encoder_hidden_states_mask": encoder_hidden_states_mask, "image_rotary_emb": image_rotary_emb}
    image, text = call(
        self.attn, hidden_states=image, encoder_hidden_states=text, **extras, **(joint_attention_kwargs or {})
    )
    image, text = add(hidden_states, image, gate), add(encoder_hidden_states, text, text_gate)
    image = saturate(add_mlp(self.img_norm2, self.img_mlp, image, terms))
    return saturate(add_mlp(self.txt_norm2, self.txt_mlp, text, text_terms)), image


FAMILY = Family(
    "Qwen-Image",
    own={
        f"{SOURCE}.QwenImageTransformer2DModel": None,
        f"{SOURCE}.QwenImageTransformerBlock": block,
        f"{SOURCE}.QwenEmbedRope": rotary_tables,
        f"{SOURCE}.QwenEmbedLayer3DRope": rotary_tables,
    },
    borrowed={**LAYERS, **FINAL_NORM, "diffusers.models.attention_processor.Attention": attention},
)
