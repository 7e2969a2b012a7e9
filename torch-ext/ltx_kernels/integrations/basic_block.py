"""diffusers' `BasicTransformerBlock`, as DiT and the UNets of Stable Diffusion 1.5 and XL use it."""

from __future__ import annotations

from typing import Any, ClassVar

from torch import Tensor
from torch.nn import functional

from .diffusers_attention import ProcessorPatch, add_attention
from .diffusers_layers import LAYERS, add_feed_forward, add_modulated_feed_forward, per_sample
from .family import Family
from .forwards import Patch
from .stock_code import NotStock, StockCode

NORM_TYPES = ("layer_norm", "ada_norm_zero")  # Stable Diffusion's and DiT's


class Attention(ProcessorPatch):
    summary = "Q, K and V in one product, attention"
    signatures = ("hidden_states encoder_hidden_states attention_mask cross_attention_kwargs",)
    processors: ClassVar = {
        "AttnProcessor2_0": "attn hidden_states encoder_hidden_states attention_mask temb args kwargs"
    }
    processor_reads = (
        "heads to_q to_k to_v to_out spatial_norm group_norm norm_cross norm_q norm_k residual_connection "
        "rescale_output_factor"
    )

    def heads(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor | None:
        x, context = hidden_states, encoder_hidden_states
        if kwargs or x.dim() != 3 or not self.has_stock_processor() or self._has_extras():
            return None
        if context is not None and (context.dim() != 3 or context.shape[0] != x.shape[0]):
            return None
        heads = self.module.heads
        query, key, value = [each.view(*each.shape[:2], heads, -1) for each in self.project(x, context)]
        return self.attend(query, key, value, self.mask_of_heads(attention_mask, key)).flatten(2)

    def has_default_backend(self) -> bool:
        return True  # here another backend is another processor

    def attend_as_stock(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        return functional.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2)

    def _has_extras(self) -> bool:
        attn = self.module
        norms = (attn.spatial_norm, attn.group_norm, attn.norm_cross, attn.norm_q, attn.norm_k)
        has_norm = any(norm is not None for norm in norms)
        return has_norm or attn.residual_connection or attn.rescale_output_factor != 1


class Block(Patch):
    summary = "residuals in the products"
    signatures = (
        (
            "hidden_states attention_mask encoder_hidden_states encoder_attention_mask timestep "
            "cross_attention_kwargs class_labels added_cond_kwargs"
        ),
    )
    reads = (
        "norm_type norm1 attn1 norm2 attn2 norm3 ff only_cross_attention pos_embed fuser scale_shift_table "
        "_chunk_size _chunk_dim"
    )

    @classmethod
    def vet(cls, module: Any) -> list[StockCode]:
        if module.norm_type not in NORM_TYPES:
            raise NotStock(f"its norm type is {module.norm_type}")
        return super().vet(module)

    def __call__(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        timestep: Tensor | None = None,
        cross_attention_kwargs: dict[str, Any] | None = None,
        class_labels: Tensor | None = None,
        added_cond_kwargs: dict[str, Tensor] | None = None,
    ) -> Tensor:
        block, text = self.module, encoder_hidden_states
        if cross_attention_kwargs or hidden_states.dim() != 3 or not self._is_usual():
            conditions = (timestep, cross_attention_kwargs, class_labels, added_cond_kwargs)
            return self.stock(hidden_states, attention_mask, text, encoder_attention_mask, *conditions)

        x = hidden_states.contiguous()  # a convolution leaves the tokens as columns
        if block.norm_type == "layer_norm":
            branch, gate, modulations = block.norm1(x), None, []
        else:
            branch, *vectors = block.norm1(x, timestep, class_labels, hidden_dtype=x.dtype)
            gate, *modulations = per_sample(*vectors)
        context = text if block.only_cross_attention else None
        hidden = add_attention(
            block.attn1, x, gate, branch, encoder_hidden_states=context, attention_mask=attention_mask
        )
        cross, mask = block.attn2, encoder_attention_mask
        if cross is not None:
            x = hidden.value()
            hidden = add_attention(
                cross, x, None, block.norm2(x), encoder_hidden_states=text, attention_mask=mask
            )
        if modulations:
            return add_modulated_feed_forward(block.norm3, block.ff, hidden, *modulations)
        x = hidden.value()
        return add_feed_forward(block.ff, x, None, block.norm3(x))

    def _is_usual(self) -> bool:
        block = self.module
        return block.norm_type in NORM_TYPES and block.pos_embed is None and block._chunk_size is None


FAMILY = Family(
    own={"diffusers.models.attention.BasicTransformerBlock": Block},
    borrowed={**LAYERS, "diffusers.models.attention_processor.Attention": Attention},
)
