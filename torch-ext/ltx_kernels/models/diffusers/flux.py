"""FLUX.1's blocks. The model's own forward, with its ControlNet residuals, stays stock."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ...fused import Activation, activate, add, call, linear, linear_of_joined, per_sample, qkv, value
from ...fused.qk_norm_rope import covers
from ...fused.streams import join
from ...patching.patch import RUN_STOCK, Family, patch
from .attention import attend, attention_patch, has_stock_processor, may_change_its_input
from .joint import FUSED_SPECS, SPECS, finish_stream, joint_out, joint_qkv, rope_of_tokens, saturate
from .layers import LAYERS

SOURCE = "diffusers.models.transformers.transformer_flux"
INPUTS = "hidden_states encoder_hidden_states attention_mask image_rotary_emb"


@attention_patch(
    "q/k norm + RoPE, joint attention",
    f"{INPUTS} kwargs",
    "head_dim added_kv_proj_dim norm_q norm_k norm_added_q norm_added_k to_out to_add_out",
    FluxAttnProcessor=f"attn {INPUTS}",
)
def attention(
    self: Any, hidden_states: Activation, encoder_hidden_states: Any = None, attention_mask: Any = None,
    image_rotary_emb: Any = None, **kwargs: Any,
) -> Any:  # fmt: skip
    image, text, tables, head_dim = hidden_states, encoder_hidden_states, image_rotary_emb, self.head_dim
    start = 0 if text is None else text.shape[1]  # the text's tokens come first
    if kwargs or not has_stock_processor(self) or (text is None) != (self.added_kv_proj_dim is None):
        return RUN_STOCK
    if any(each.shape != (start + image.shape[1], head_dim) for each in tables or ()):
        return RUN_STOCK
    rope, specs = rope_of_tokens(tables, slice(start, None)), FUSED_SPECS if self.fused_projections else SPECS
    if rope is not None and not covers(rope, image):
        return RUN_STOCK
    if text is None:
        query, key, values = qkv(self, specs[0], image, head_dim=head_dim, rope=rope)
        return attend(self, query, key, values, attention_mask)
    query, key, values = joint_qkv(
        self, specs, image, text, head_dim, rope, rope_of_tokens(tables, slice(start))
    )
    return joint_out(self, attend(self, query, key, values, attention_mask), start)


@patch("residual + norm + modulation", "norm1 norm1_context attn norm2 norm2_context ff ff_context")
def double_block(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor,
    image_rotary_emb: Any = None, joint_attention_kwargs: Any = None,
) -> tuple[Activation, Activation]:  # fmt: skip
    image, *image_vectors = call(self.norm1, hidden_states, emb=temb)
    text, *text_vectors = call(self.norm1_context, encoder_hidden_states, emb=temb)
    extras = {"image_rotary_emb": image_rotary_emb, **(joint_attention_kwargs or {})}
    image, text, *ip_adapter = call(self.attn, hidden_states=image, encoder_hidden_states=text, **extras)
    image = value(finish_stream(self.norm2, self.ff, hidden_states, image, per_sample(*image_vectors)))
    text = finish_stream(
        self.norm2_context, self.ff_context, encoder_hidden_states, text, per_sample(*text_vectors)
    )
    return saturate(text), image + ip_adapter[0] if ip_adapter else image


@patch(
    "linear + GELU, no concatenation of the branches",
    "norm attn proj_mlp act_mlp proj_out",
    linears="proj_mlp proj_out",
)
def single_block(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor,
    image_rotary_emb: Any = None, joint_attention_kwargs: Any = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    x, start = join(encoder_hidden_states, hidden_states), encoder_hidden_states.shape[1]
    branch, gate = call(self.norm, x, emb=temb)
    expanded = activate(self.act_mlp, linear(self, self.proj_mlp, branch))
    if may_change_its_input(self.attn):
        expanded = value(expanded)
    attended = call(
        self.attn, hidden_states=branch, image_rotary_emb=image_rotary_emb, **(joint_attention_kwargs or {})
    )
    x = saturate(add(x, linear_of_joined(self, self.proj_out, attended, expanded), *per_sample(gate)))
    return x[:, :start], x[:, start:]


FAMILY = Family(
    "FLUX.1",
    own={
        f"{SOURCE}.FluxTransformerBlock": double_block,
        f"{SOURCE}.FluxSingleTransformerBlock": single_block,
        f"{SOURCE}.FluxAttention": attention,
    },
    borrowed=LAYERS,
)
