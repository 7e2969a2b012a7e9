"""Self- and cross-attention."""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor, nn

from ...ops.unchecked import attention, norm_rope_qk, rope_qk
from ..choice import takes_fp8, takes_our_attention
from ..forwards import Patch, code_objection
from ..fp8 import Quantized
from ..norms import fusable_rmsnorm
from ..plain import are_alike, is_idle_dropout
from ..products import project, project_kv, project_qkv
from .hidden import Hidden, Modulation, add_projection
from .rotary import tables_for

SOURCE = "diffusers.models.transformers.transformer_ltx"


class Attention(Patch):
    summary = "q/k norm + RoPE, attention"
    signatures = ("hidden_states encoder_hidden_states attention_mask image_rotary_emb kwargs",)
    reads = "processor"

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.source: Any = sys.modules[SOURCE]
        self.backends = sys.modules[self.source.dispatch_attention_fn.__module__]._AttentionBackendRegistry

    @classmethod
    def objection(cls, module: Any) -> str | None:
        processor = type(module.processor)
        if processor is not sys.modules[SOURCE].LTXVideoAttnProcessor:
            return f"custom processor {processor.__name__}"
        signature = "attn hidden_states encoder_hidden_states attention_mask image_rotary_emb"
        reads = "heads to_q to_k to_v norm_q norm_k to_out"
        return super().objection(module) or code_objection(
            processor.__call__, processor, module, (signature,), reads
        )

    def __call__(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
        **kwargs: Any,
    ) -> Tensor:
        attn = self.module
        if kwargs or not self._has_stock_processor():
            return self.stock(
                hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb, **kwargs
            )
        attended = self._heads(hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb)
        return attn.to_out[1](project(attn.to_out[0], attended, self.fp8))

    def add_to(self, residual: Tensor, gate: Modulation | None, *inputs: Any) -> Hidden:
        """`residual + gate * attn(*inputs)`."""
        projection, dropout = self.module.to_out
        if not self._has_stock_processor() or not is_idle_dropout(dropout):
            return Hidden(residual, self(*inputs), gate)
        return add_projection(residual, projection, self._heads(*inputs), gate, self.fp8)

    def takes_quantized(self, x: Tensor) -> bool:
        """As self-attention's input."""
        attn = self.module
        return self.fp8 and self._has_stock_processor() and takes_fp8(x, attn.to_q, attn.to_k, attn.to_v)

    def is_replayable(self) -> bool:
        processor = self.module.processor
        return (
            self._has_stock_processor()
            and processor._attention_backend is None
            and processor._parallel_config is None
        )

    def _has_stock_processor(self) -> bool:
        return type(self.module.processor) is self.source.LTXVideoAttnProcessor

    def _heads(
        self,
        x: Tensor | Quantized,
        context: Tensor | None,
        mask: Tensor | None,
        rotary: tuple[Tensor, Tensor] | None,
    ) -> Tensor:
        attn = self.module
        if context is None:
            query, key, value = project_qkv(attn.to_q, attn.to_k, attn.to_v, x, self.fp8)
        else:
            query = project(attn.to_q, x, self.fp8)
            key, value = project_kv(attn.to_k, attn.to_v, context)
        query, key = self._norm_and_rotate(query, key, rotary)
        query, key, value = (each.view(*each.shape[:2], attn.heads, -1) for each in (query, key, value))
        return self._attend(query, key, value, mask).flatten(2)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        """Our kernel stands in for the default backend alone: any other is the user's choice."""
        attn = self.module
        backend, parallel = attn.processor._attention_backend, attn.processor._parallel_config
        batch, keys = key.shape[:2]
        is_default = (
            parallel is None and backend is None and self.backends.get_active_backend()[0] == "native"
        )
        if is_default and (mask is None or mask.shape == (batch, 1, keys)):
            bias = None if mask is None else mask[:, None]
            if takes_our_attention(query, key, value, bias):
                scale = query.shape[-1] ** -0.5
                return attention(query, key, value, bias, None, scale, False, 0, False, 0)[0]
        if mask is not None:
            mask = attn.prepare_attention_mask(mask, keys, batch)
            mask = mask.view(batch, attn.heads, -1, mask.shape[-1])
        options = {"attn_mask": mask, "backend": backend, "parallel_config": parallel}
        return self.source.dispatch_attention_fn(query, key, value, **options).to(query.dtype)

    def _norm_and_rotate(
        self, query: Tensor, key: Tensor, rotary: tuple[Tensor, Tensor] | None
    ) -> tuple[Tensor, Tensor]:
        """The norms run across heads, so to the kernels a token is one wide head."""
        attn = self.module
        if rotary is None:
            return attn.norm_q(query), attn.norm_k(key)
        tables = tables_for(query, rotary) if query.shape == key.shape and are_alike(query, key) else None
        q_norm, k_norm = fusable_rmsnorm(attn.norm_q, query), fusable_rmsnorm(attn.norm_k, key)
        if tables is not None and q_norm is not None and k_norm is not None and q_norm.eps == k_norm.eps:
            query, key = norm_rope_qk(
                query[:, :, None], key[:, :, None], q_norm.weight, k_norm.weight, *tables, q_norm.eps, True
            )
            return query.flatten(2), key.flatten(2)
        query, key = attn.norm_q(query), attn.norm_k(key)
        if tables is None or not are_alike(query, key):
            return self.source.apply_rotary_emb(query, rotary), self.source.apply_rotary_emb(key, rotary)
        query, key = rope_qk(query[:, :, None], key[:, :, None], *tables, True)
        return query.flatten(2), key.flatten(2)
