"""FLUX.2's two attentions, with or without klein's KV cache of the reference images' tokens."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...fused import Activation, call, linear, linear_of_joined, value
from ...fused.packed import packed_linear, packed_qkv
from ...fused.qk_norm_rope import covers
from ...fused.streams import split
from ...patching.patch import RUN_STOCK
from .attention import attend, attention_patch, has_stock_processor, to_out
from .joint import FUSED_SPECS, SPECS, joint_qkv, rope_of_tokens

JOINT_INPUTS = "hidden_states encoder_hidden_states attention_mask image_rotary_emb"
INPUTS = "hidden_states attention_mask image_rotary_emb"
CACHE_INPUTS = {
    "Flux2KVAttnProcessor": "kv_cache kv_cache_mode num_ref_tokens",
    "Flux2KVParallelSelfAttnProcessor": "kv_cache kv_cache_mode num_txt_tokens num_ref_tokens",
}


def _is_covered(attn: Any, tables: Any, tokens: int, kwargs: dict[str, Any]) -> bool:
    known = CACHE_INPUTS.get(type(attn.processor).__name__, "").split()
    fit = all(each.shape == (tokens, attn.head_dim) for each in tables or ())
    return fit and all(name in known for name in kwargs) and has_stock_processor(attn)


def _insert(outer: Tensor, start: int, inner: Tensor) -> Tensor:
    return torch.cat([outer[:, :start], inner, outer[:, start:]], dim=1)


def _attend(
    attn: Any, heads: list[Tensor], mask: Tensor | None, num_txt_tokens: int = 0, num_ref_tokens: int = 0,
    kv_cache: Any = None, kv_cache_mode: str | None = None,
) -> Tensor:  # fmt: skip
    """The references' tokens follow the text's. They attend only to each other, so a step can cache them."""
    (query, key, values), start, end = heads, num_txt_tokens, num_txt_tokens + num_ref_tokens
    if kv_cache_mode == "cached" and kv_cache is not None:
        key, values = [_insert(own, start, cached) for own, cached in zip((key, values), kv_cache.get())]
        return value(attend(attn, query, key, values, None, has_all_keys=True))
    if kv_cache_mode != "extract" or num_ref_tokens <= 0:
        return value(attend(attn, query, key, values, mask))
    own_query, own_key, own_values = [each[:, start:end] for each in heads]
    if kv_cache is not None:
        kv_cache.store(own_key.clone(), own_values.clone())
    others = torch.cat([query[:, :start], query[:, end:]], dim=1)
    others = value(attend(attn, others, key, values, None, has_all_keys=True))
    return _insert(
        others, start, value(attend(attn, own_query, own_key, own_values, None, has_all_keys=True))
    )


@attention_patch(
    "q/k norm + RoPE, joint attention",
    f"{JOINT_INPUTS} kwargs",
    "head_dim added_kv_proj_dim norm_q norm_k norm_added_q norm_added_k to_out to_add_out",
    Flux2AttnProcessor=f"attn {JOINT_INPUTS}",
    Flux2KVAttnProcessor=f"attn {JOINT_INPUTS} {CACHE_INPUTS['Flux2KVAttnProcessor']}",
)
def joint_attention(
    self: Any, hidden_states: Activation, encoder_hidden_states: Any = None, attention_mask: Any = None,
    image_rotary_emb: Any = None, **kwargs: Any,
) -> tuple[Activation, Activation] | None:  # fmt: skip
    image, text, tables = hidden_states, encoder_hidden_states, image_rotary_emb
    if text is None or self.added_kv_proj_dim is None:
        return RUN_STOCK
    start, specs = text.shape[1], FUSED_SPECS if self.fused_projections else SPECS
    if not _is_covered(self, tables, start + image.shape[1], kwargs):
        return RUN_STOCK
    rope, text_rope = rope_of_tokens(tables, slice(start, None)), rope_of_tokens(tables, slice(start))
    if rope is not None and not covers(rope, image):
        return RUN_STOCK
    heads = joint_qkv(self, specs, image, text, self.head_dim, rope, text_rope)
    text, image = split(_attend(self, heads, attention_mask, start, **kwargs), start)
    text = linear(self, self.to_add_out, text)
    return to_out(self, image), text


@attention_patch(
    "q/k norm + RoPE, attention, no concatenation of the branches",
    f"{INPUTS} kwargs",
    "to_qkv_mlp_proj inner_dim mlp_hidden_dim mlp_mult_factor head_dim norm_q norm_k mlp_act_fn to_out",
    linears="to_qkv_mlp_proj to_out",
    Flux2ParallelSelfAttnProcessor=f"attn {INPUTS}",
    Flux2KVParallelSelfAttnProcessor=f"attn {INPUTS} {CACHE_INPUTS['Flux2KVParallelSelfAttnProcessor']}",
)
def parallel_attention(
    self: Any, hidden_states: Activation, attention_mask: Any = None, image_rotary_emb: Any = None,
    **kwargs: Any,
) -> Tensor | None:  # fmt: skip
    if not _is_covered(self, image_rotary_emb, hidden_states.shape[1], kwargs):
        return RUN_STOCK
    rope = rope_of_tokens(image_rotary_emb, slice(None))
    if rope is not None and not covers(rope, hidden_states):
        return RUN_STOCK
    outputs = packed_linear(self, self.to_qkv_mlp_proj, hidden_states)
    whole = 3 * self.inner_dim + self.mlp_hidden_dim * self.mlp_mult_factor
    width = self.inner_dim * outputs.shape[-1] // whole  # tensor parallelism leaves a rank a share of each
    *heads, rest = packed_qkv(outputs, width, [self.norm_q, self.norm_k], self.head_dim, rope)
    attended = _attend(self, heads, attention_mask, **kwargs)
    del heads  # the MLP is where memory peaks
    return linear_of_joined(self, self.to_out, attended, call(self.mlp_act_fn, rest))
