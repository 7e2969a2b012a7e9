"""Falcon. Its linear layers are a class of their own, and are called as they are."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ... import fused
from ...fused.qk_norm_rope import qk_norm_rope
from ...patching.marks import mark_of
from ...patching.patch import RUN_STOCK, Family, patch
from ...patching.stock_code import Skip, qualified_name
from .attention import is_causal_call, rope_for, study_attention

SOURCE = "transformers.models.falcon.modeling_falcon"
INPUTS = "attention_mask position_ids layer_past use_cache output_attentions position_embeddings"
KNOWN_INPUTS = frozenset(("alibi", *INPUTS.split()))


def _study_mlp(module: Any) -> None:
    if qualified_name(type(module.act)) != "transformers.activations.GELUActivation":
        raise Skip(f"its activation is {type(module.act).__name__}, not GELU")


@patch("GELU", "dense_h_to_4h act dense_4h_to_h", study=_study_mlp)
def mlp(self: Any, x: Tensor) -> Tensor:
    return self.dense_4h_to_h(fused.activate(self.act, self.dense_h_to_4h(x)))


def _is_usual(self: Any, inputs: dict[str, Any]) -> bool:
    """Neither ALiBi, nor another implementation than sdpa."""
    facts = mark_of(self).facts
    functions = getattr(facts.source, "ALL_ATTENTION_FUNCTIONS", None)
    return (
        all(name in KNOWN_INPUTS for name in inputs)
        and inputs.get("alibi") is None
        and not (self.config.alibi or inputs.get("output_attentions"))
        and not (self.training and self.config.attention_dropout)
        and self.config._attn_implementation == "sdpa"
        and (functions is None or functions["sdpa"] is facts.sdpa)
        and facts.sdpa_code.is_intact()
    )


def _split(self: Any, projected: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Into `[B, S, H, D]`. Each group of query heads is followed by its key head and its value head."""
    is_grouped = self.new_decoder_architecture
    groups = self.num_kv_heads if is_grouped or self.multi_query else self.num_heads
    heads = projected.view(*projected.shape[:2], groups, -1, self.head_dim)
    query, key, values = heads.split((self.num_heads // groups, 1, 1), dim=3)
    # Releases that have no grouped heads cache a copy of the keys and values for each query head.
    if is_grouped and not hasattr(self, "num_key_value_groups"):
        key, values = key.expand_as(query), values.expand_as(query)
    return query.flatten(2, 3), key.flatten(2, 3), values.flatten(2, 3)


@patch(
    "RoPE of q and k, attention in decoding",
    "query_key_value dense config num_heads num_kv_heads head_dim new_decoder_architecture multi_query "
    "layer_idx is_causal training attention_dropout scaling inv_norm_factor",
    f"hidden_states {INPUTS} kwargs",
    f"hidden_states alibi {INPUTS} kwargs",  # transformers 5.17
    study=study_attention,
    head_dim=lambda attn: attn.head_dim,
)
def attention(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, None] | None:
    rope = rope_for(hidden_states, kwargs.get("position_embeddings"), self.head_dim)
    if args or rope is None or not _is_usual(self, kwargs):
        return RUN_STOCK
    mask, cache = kwargs.get("attention_mask"), kwargs.get("layer_past")
    query, key, values = _split(self, self.query_key_value(hidden_states))
    query, key, values = [each.transpose(1, 2) for each in (*qk_norm_rope([], query, key, rope), values)]
    if cache is not None:
        key, values = cache.update(key, values, self.layer_idx)
    scale = getattr(self, "scaling", self.head_dim**-0.5)

    def stock() -> Tensor:
        return mark_of(self).facts.sdpa(self, query, key, values, mask, scaling=scale)[0].flatten(2)

    heads = [each.transpose(1, 2) for each in (query, key, values)]
    attended = fused.attention(
        self, heads[0], heads[1], heads[2], mask, scale, is_causal_call(self, query.shape[2], mask), stock
    )
    return self.dense(fused.value(attended)), None


FAMILY = Family("Falcon", own={f"{SOURCE}.FalconAttention": attention, f"{SOURCE}.FalconMLP": mlp})
