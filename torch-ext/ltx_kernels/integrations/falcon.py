"""Falcon, as in transformers. Its linear layers are a class of their own, so its products stay PyTorch's."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..ops.unchecked import attention, gelu
from . import llama
from .choice import takes_our_attention
from .family import Family
from .forwards import Patch
from .plain import is_plain_tensor, runs_stock
from .stock_code import NotStock, StockCode, qualified_name
from .transformers_attention import align_keys, is_causal_call

SOURCE = "transformers.models.falcon.modeling_falcon"
GELU_CLASS = "transformers.activations.GELUActivation"
ATTENTION_INPUTS = "attention_mask position_ids layer_past use_cache output_attentions position_embeddings"
KNOWN_INPUTS = frozenset(("alibi", *ATTENTION_INPUTS.split()))


class Mlp(Patch):
    summary = "GELU"
    signatures = ("x",)
    reads = "dense_h_to_4h act dense_4h_to_h"

    @classmethod
    def vet(cls, module: Any) -> list[StockCode]:
        if qualified_name(type(module.act)) != GELU_CLASS:
            raise NotStock(f"its activation is {type(module.act).__name__}, not GELU")
        return super().vet(module)

    @classmethod
    def study(cls, module: Any) -> dict[str, Any]:
        return {"gelu_class": type(module.act)}

    def __call__(self, x: Tensor) -> Tensor:
        mlp, act = self.module, self.module.act
        x = mlp.dense_h_to_4h(x)
        is_stock_gelu = (
            type(act) is self.facts.gelu_class and act.act is torch._C._nn.gelu and runs_stock(act)
        )
        return mlp.dense_4h_to_h(gelu(x, False) if is_stock_gelu and is_plain_tensor(x) else act(x))


class Attention(llama.Attention):
    """RoPE is Llama's. A model with ALiBi, or with another implementation than sdpa, runs the stock code.

    The model always passes a dense mask, so attention itself is ours only in steps of one token.
    """

    summary = "RoPE of q and k, attention in decoding"

    signatures = (
        f"hidden_states {ATTENTION_INPUTS} kwargs",
        f"hidden_states alibi {ATTENTION_INPUTS} kwargs",  # transformers 5.17
    )
    reads = (
        "query_key_value dense config num_heads num_kv_heads head_dim new_decoder_architecture multi_query "
        "layer_idx is_causal training attention_dropout scaling inv_norm_factor"
    )

    fp8_layers = ""

    @classmethod
    def study(cls, module: Any) -> dict[str, Any]:
        # Releases that have no grouped heads cache a copy of the keys and values for each query head.
        return {**super().study(module), "repeats_groups": not hasattr(module, "num_key_value_groups")}

    def __call__(self, hidden_states: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        if args or hidden_states.dim() != 3 or not self._covers(kwargs):
            return self.stock(hidden_states, *args, **kwargs)
        attn, mask, cache = self.module, kwargs.get("attention_mask"), kwargs.get("layer_past")
        query, key, value = self._split(attn.query_key_value(hidden_states))
        query, key = self.rotate(query, key, *kwargs["position_embeddings"])
        value = value.transpose(1, 2)
        if cache is not None:
            key, value = cache.update(key, value, attn.layer_idx)

        q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        scale = getattr(attn, "scaling", attn.head_dim**-0.5)
        if takes_our_attention(q, k, v, mask):
            causal = is_causal_call(attn, q.shape[1], mask)
            attended = attention(q, *align_keys(q, k, v, causal), mask, None, scale, causal, 0, False, 0)[0]
        else:
            attended = self.facts.sdpa(attn, query, key, value, mask, scaling=scale)[0]
        return attn.dense(attended.flatten(2)), None

    def takes_quantized(self, x: Tensor) -> bool:
        return False

    def _covers(self, inputs: dict[str, Any]) -> bool:
        attn, functions = self.module, getattr(self.facts.source, "ALL_ATTENTION_FUNCTIONS", None)
        return (
            all(name in KNOWN_INPUTS for name in inputs)
            and inputs.get("position_embeddings") is not None
            and inputs.get("alibi") is None
            and not (attn.config.alibi or inputs.get("output_attentions"))
            and not (attn.training and attn.config.attention_dropout)
            and attn.config._attn_implementation == "sdpa"
            and (functions is None or functions["sdpa"] is self.facts.sdpa)
        )

    def _split(self, fused: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Into `[B, S, H, D]`. Each group of query heads is followed by its key head and its value head."""
        attn = self.module
        is_grouped = attn.new_decoder_architecture
        groups = attn.num_kv_heads if is_grouped or attn.multi_query else attn.num_heads
        size = attn.num_heads // groups
        query, key, value = fused.view(*fused.shape[:2], groups, -1, attn.head_dim).split((size, 1, 1), dim=3)
        if is_grouped and self.facts.repeats_groups:
            key, value = key.expand_as(query), value.expand_as(query)
        return query.flatten(2, 3), key.flatten(2, 3), value.flatten(2, 3)


FAMILY = Family(own={f"{SOURCE}.FalconAttention": Attention, f"{SOURCE}.FalconMLP": Mlp}, borrowed={})
