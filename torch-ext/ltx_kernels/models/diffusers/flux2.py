"""The blocks of FLUX.2 dev and klein. The model's own forward stays stock."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from ...fused import Activation, Modulation, add, call, linear, norm_modulate, value
from ...fused.packed import packed_glu, packed_linear
from ...fused.streams import join
from ...patching.marks import mark_of
from ...patching.patch import RUN_STOCK, Family, patch
from .flux2_attention import joint_attention, parallel_attention
from .joint import finish_stream, saturate
from .layers import FINAL_NORM, LAYERS

SOURCE = "diffusers.models.transformers.transformer_flux2"


@patch("all axes at once", "theta axes_dim")
def rotary_tables(self: Any, ids: Tensor) -> tuple[Tensor, ...] | None:
    """A quarter of the launches, while the GPU waits for them. The result is stock's, bit for bit."""
    width = self.axes_dim[0]
    if set(self.axes_dim) != {width} or width % 2 or ids.shape[1:] != (len(self.axes_dim),):
        return RUN_STOCK
    exponents = torch.arange(0, width, 2, dtype=torch.float64, device=ids.device) / width
    angles = ids.float()[..., None] * (self.theta**exponents).reciprocal()
    halves = torch.stack([angles.cos(), angles.sin()]).float()
    return torch.stack([halves, halves], dim=-1).flatten(2).unbind()


@patch("SwiGLU in the layer before it", "gate_fn")
def swiglu(self: Any, x: Activation) -> Activation:
    return packed_glu(self.gate_fn, x)


@patch("linear + gate + residual", "linear_in act_fn linear_out", linears="linear_in linear_out")
def feed_forward(self: Any, x: Activation) -> Activation:
    return linear(self, self.linear_out, call(self.act_fn, packed_linear(self, self.linear_in, x)))


def _modulation_class(block: Any) -> Any:
    return sys.modules[SOURCE].Flux2Modulation


def _modulations(block: Any, vectors: Tensor, branches: int) -> list[Modulation]:
    """A shift, a scale and a gate for each branch."""
    return [Modulation(each) for branch in mark_of(block).facts.split(vectors, branches) for each in branch]


@patch(
    "residual + norm + modulation",
    "norm1 norm1_context attn norm2 norm2_context ff ff_context",
    study=_modulation_class,
)
def double_block(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, temb_mod_img: Tensor,
    temb_mod_txt: Tensor, image_rotary_emb: Any = None, joint_attention_kwargs: Any = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    shift, scale, *terms = _modulations(self, temb_mod_img, 2)
    image = norm_modulate(self.norm1, hidden_states, scale, shift)
    shift, scale, *text_terms = _modulations(self, temb_mod_txt, 2)
    text = norm_modulate(self.norm1_context, encoder_hidden_states, scale, shift)
    extras = {"image_rotary_emb": image_rotary_emb, **(joint_attention_kwargs or {})}
    image, text = call(self.attn, hidden_states=image, encoder_hidden_states=text, **extras)
    image = finish_stream(self.norm2, self.ff, hidden_states, image, terms)
    text = finish_stream(self.norm2_context, self.ff_context, encoder_hidden_states, text, text_terms)
    return saturate(text), value(image)


@patch("norm + modulation, gate + residual", "norm attn", study=_modulation_class)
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
    update = call(self.attn, hidden_states=norm_modulate(self.norm, x, scale, shift), **extras)
    x = saturate(add(x, update, gate))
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
        f"{SOURCE}.Flux2PosEmbed": rotary_tables,
        f"{SOURCE}.Flux2SwiGLU": swiglu,
    },
    borrowed={**LAYERS, **FINAL_NORM},
)
