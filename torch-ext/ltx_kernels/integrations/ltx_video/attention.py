"""Self- and cross-attention."""

from __future__ import annotations

from typing import Any, ClassVar

from torch import Tensor

from ...ops.unchecked import norm_rope_qk, rope_qk
from ..choice import takes_fp8
from ..diffusers_attention import DispatchingPatch
from ..fp8 import Quantized
from ..norms import fusable_qk_norms
from ..plain import are_alike
from .rotary import tables_for

SOURCE = "diffusers.models.transformers.transformer_ltx"
INPUTS = "hidden_states encoder_hidden_states attention_mask image_rotary_emb"


class Attention(DispatchingPatch):
    summary = "q/k norm + RoPE, attention"
    signatures = (f"{INPUTS} kwargs",)
    processors: ClassVar = {"LTXVideoAttnProcessor": f"attn {INPUTS}"}
    processor_reads = "heads to_q to_k to_v norm_q norm_k to_out"

    def heads(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
        **kwargs: Any,
    ) -> Tensor | Quantized | None:
        if kwargs or not self.has_stock_processor():
            return None
        query, key, value = self.project(hidden_states, encoder_hidden_states)
        query, key = self._norm_and_rotate(query, key, image_rotary_emb)
        heads = self.module.heads
        query, key, value = [each.view(*each.shape[:2], heads, -1) for each in (query, key, value)]
        return self.attend_for_output(query, key, value, self.mask_of_heads(attention_mask, key))

    def takes_quantized(self, x: Tensor) -> bool:
        """As self-attention's input."""
        attn = self.module
        return self.fp8 and self.has_stock_processor() and takes_fp8(x, attn.to_q, attn.to_k, attn.to_v)

    def _norm_and_rotate(
        self, query: Tensor, key: Tensor, rotary: tuple[Tensor, Tensor] | None
    ) -> tuple[Tensor, Tensor]:
        """The norms run across heads, so to the kernels a token is one wide head."""
        attn = self.module
        if rotary is None:
            return attn.norm_q(query), attn.norm_k(key)
        tables = tables_for(query, rotary) if query.shape == key.shape and are_alike(query, key) else None
        norms = fusable_qk_norms(attn.norm_q, attn.norm_k, query, key)
        if tables is not None and norms is not None:
            query, key = norm_rope_qk(
                query[:, :, None], key[:, :, None], *norms.weights, *tables, norms.eps, True
            )
            return query.flatten(2), key.flatten(2)
        query, key = attn.norm_q(query), attn.norm_k(key)
        if tables is None or not are_alike(query, key):
            return self.facts.source.apply_rotary_emb(query, rotary), self.facts.source.apply_rotary_emb(
                key, rotary
            )
        query, key = rope_qk(query[:, :, None], key[:, :, None], *tables, True)
        return query.flatten(2), key.flatten(2)
