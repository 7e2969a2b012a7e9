"""The blocks of FLUX.2 dev and klein. The model's own forward stays stock."""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor

from ...fused import Activation, Modulation, add, call, linear, linear_of_joined, norm_modulate, value
from ...fused.packed import packed_glu, packed_linear, packed_qkv
from ...fused.qk_norm_rope import covers
from ...fused.streams import join
from ...patching.marks import mark_of
from ...patching.patch import RUN_STOCK, Family, patch
from . import flux
from .attention import attend, attention_patch, has_stock_processor
from .layers import FINAL_NORM, LAYERS

SOURCE = "diffusers.models.transformers.transformer_flux2"
INPUTS = "hidden_states attention_mask image_rotary_emb"

joint_attention = attention_patch(
    flux.attention.summary, f"{flux.INPUTS} kwargs", flux.READS, Flux2AttnProcessor=f"attn {flux.INPUTS}"
)(flux.attention.forward)


@patch("SwiGLU in the layer before", "gate_fn")
def swiglu(self: Any, x: Activation) -> Tensor:
    return packed_glu(self.gate_fn, x)


@patch(
    "linear + SwiGLU, linear + gate + residual", "linear_in act_fn linear_out", linears="linear_in linear_out"
)
def feed_forward(self: Any, x: Activation) -> Activation:
    return linear(self, self.linear_out, call(self.act_fn, packed_linear(self, self.linear_in, x)))


@attention_patch(
    "q/k norm + RoPE, attention, no concatenation of the branches",
    f"{INPUTS} kwargs",
    "to_qkv_mlp_proj inner_dim mlp_hidden_dim mlp_mult_factor head_dim norm_q norm_k mlp_act_fn to_out",
    linears="to_qkv_mlp_proj to_out",
    Flux2ParallelSelfAttnProcessor=f"attn {INPUTS}",
)
def parallel_attention(
    self: Any,
    hidden_states: Activation,
    attention_mask: Any = None,
    image_rotary_emb: Any = None,
    **kwargs: Any,
) -> Tensor | None:
    x, tables, head_dim = hidden_states, image_rotary_emb, self.head_dim
    if (
        kwargs
        or not has_stock_processor(self)
        or any(each.shape != (x.shape[1], head_dim) for each in tables or ())
    ):
        return RUN_STOCK
    rope = flux.rope_of_tokens(tables, slice(None))
    if rope is not None and not covers(rope, x):
        return RUN_STOCK
    outputs = packed_linear(self, self.to_qkv_mlp_proj, x)
    # Tensor parallelism leaves each rank a share of every projection.
    width = (
        outputs.shape[-1]
        * self.inner_dim
        // (3 * self.inner_dim + self.mlp_hidden_dim * self.mlp_mult_factor)
    )
    query, key, values, rest = packed_qkv(outputs, width, [self.norm_q, self.norm_k], head_dim, rope)
    attended = value(attend(self, query, key, values, attention_mask))
    del query, key, values  # the MLP is where memory peaks
    return linear_of_joined(self, self.to_out, attended, call(self.mlp_act_fn, rest))


def _study_block(block: Any) -> Any:
    return sys.modules[SOURCE].Flux2Modulation


def _modulations(block: Any, vectors: Tensor, branches: int) -> list[Modulation]:
    """A shift, a scale and a gate for each branch."""
    return [Modulation(each) for branch in mark_of(block).facts.split(vectors, branches) for each in branch]


@patch(
    "residual + norm + modulation",
    "norm1 norm1_context attn norm2 norm2_context ff ff_context",
    study=_study_block,
)
def double_block(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, temb_mod_img: Tensor,
    temb_mod_txt: Tensor, image_rotary_emb: Any = None, joint_attention_kwargs: Any = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    shift, scale, *terms = _modulations(self, temb_mod_img, 2)
    text_shift, text_scale, *text_terms = _modulations(self, temb_mod_txt, 2)
    image, text = call(
        self.attn,
        hidden_states=norm_modulate(self.norm1, hidden_states, scale, shift),
        encoder_hidden_states=norm_modulate(
            self.norm1_context, encoder_hidden_states, text_scale, text_shift
        ),
        image_rotary_emb=image_rotary_emb,
        **(joint_attention_kwargs or {}),
    )
    image = value(flux.finish_stream(self.norm2, self.ff, hidden_states, image, terms))
    text = flux.finish_stream(self.norm2_context, self.ff_context, encoder_hidden_states, text, text_terms)
    return flux.saturate(text), image


@patch("norm + modulation, gate + residual", "norm attn", study=_study_block)
def single_block(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor | None, temb_mod: Tensor,
    image_rotary_emb: Any = None, joint_attention_kwargs: Any = None, split_hidden_states: bool = False,
    text_seq_len: int | None = None,
) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
    x, start = hidden_states, text_seq_len
    if encoder_hidden_states is not None:
        x, start = join(encoder_hidden_states, x), encoder_hidden_states.shape[1]
    shift, scale, gate = _modulations(self, temb_mod, 1)
    extras = {"image_rotary_emb": image_rotary_emb, **(joint_attention_kwargs or {})}
    x = flux.saturate(
        add(x, call(self.attn, hidden_states=norm_modulate(self.norm, x, scale, shift), **extras), gate)
    )
    return (x[:, :start], x[:, start:]) if split_hidden_states else x


FAMILY = Family(
    "FLUX.2",
    own={
        f"{SOURCE}.Flux2Transformer2DModel": None,
        f"{SOURCE}.Flux2TransformerBlock": double_block,
        f"{SOURCE}.Flux2SingleTransformerBlock": single_block,
        f"{SOURCE}.Flux2Attention": joint_attention,
        f"{SOURCE}.Flux2ParallelSelfAttention": parallel_attention,
        f"{SOURCE}.Flux2FeedForward": feed_forward,
        f"{SOURCE}.Flux2SwiGLU": swiglu,
    },
    borrowed={**LAYERS, **FINAL_NORM},
)
