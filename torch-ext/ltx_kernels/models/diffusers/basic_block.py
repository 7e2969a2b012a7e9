"""`BasicTransformerBlock`, as DiT and the UNets of Stable Diffusion 1.5 and XL use it."""

from __future__ import annotations

from typing import Any

from ...fused import Activation, AttentionSpec, add, call, norm_modulate, per_sample, qkv, value
from ...patching.patch import RUN_STOCK, Family, patch
from ...patching.stock_code import Skip
from .attention import QKV, attend, attention_patch, has_stock_processor, mask_of_heads, to_out
from .layers import LAYERS

NORM_TYPES = ("layer_norm", "ada_norm_zero")  # Stable Diffusion's and DiT's
SPEC = AttentionSpec(QKV)


def _has_extras(attn: Any) -> bool:
    norms = (attn.spatial_norm, attn.group_norm, attn.norm_cross, attn.norm_q, attn.norm_k)
    return norms != (None,) * 5 or attn.residual_connection or attn.rescale_output_factor != 1


@attention_patch(
    "Q, K and V together, attention",
    "hidden_states encoder_hidden_states attention_mask cross_attention_kwargs",
    "heads to_q to_k to_v to_out spatial_norm group_norm norm_cross norm_q norm_k residual_connection "
    "rescale_output_factor",
    AttnProcessor2_0="attn hidden_states encoder_hidden_states attention_mask temb args kwargs",
)
def attention(
    self: Any,
    hidden_states: Activation,
    encoder_hidden_states: Any = None,
    attention_mask: Any = None,
    **kwargs: Any,
) -> Activation | None:
    x, text = hidden_states, encoder_hidden_states
    if kwargs or len(x.shape) != 3 or not has_stock_processor(self) or _has_extras(self):
        return RUN_STOCK
    if text is not None and (text.dim() != 3 or text.shape[0] != x.shape[0]):
        return RUN_STOCK
    query, key, values = qkv(self, SPEC, x, text, heads=self.heads)
    return to_out(self, attend(self, query, key, values, mask_of_heads(self, attention_mask, key)))


def _study_block(module: Any) -> None:
    if module.norm_type not in NORM_TYPES:
        raise Skip(f"its norm type is {module.norm_type}")


@patch(
    "residual + norm",
    "norm_type norm1 attn1 norm2 attn2 norm3 ff only_cross_attention pos_embed fuser scale_shift_table "
    "_chunk_size _chunk_dim",
    study=_study_block,
)
def block(
    self: Any, hidden_states: Activation, attention_mask: Any = None, encoder_hidden_states: Any = None,
    encoder_attention_mask: Any = None, timestep: Any = None, cross_attention_kwargs: Any = None,
    class_labels: Any = None, added_cond_kwargs: Any = None,
) -> Activation | None:  # fmt: skip
    is_usual = self.norm_type in NORM_TYPES and self.pos_embed is None and self._chunk_size is None
    if cross_attention_kwargs or len(hidden_states.shape) != 3 or not is_usual:
        return RUN_STOCK
    x, text = (
        value(hidden_states).contiguous(),
        encoder_hidden_states,
    )  # a convolution leaves tokens as columns
    if self.norm_type == "layer_norm":
        update, gate1 = call(self.norm1, x), None
    else:
        update, *vectors = call(self.norm1, x, timestep, class_labels, hidden_dtype=x.dtype)
        gate1, shift, scale, gate2 = per_sample(*vectors)
    context = text if self.only_cross_attention else None
    update = call(self.attn1, update, encoder_hidden_states=context, attention_mask=attention_mask)
    x = add(x, update, gate1)
    if (cross := self.attn2) is not None:
        update = call(
            cross, call(self.norm2, x), encoder_hidden_states=text, attention_mask=encoder_attention_mask
        )
        x = add(x, update)
    if gate1 is None:
        return add(x, call(self.ff, call(self.norm3, x)))
    return add(x, call(self.ff, norm_modulate(self.norm3, x, scale, shift)), gate2)


FAMILY = Family(
    "DiT",
    own={"diffusers.models.attention.BasicTransformerBlock": block},
    borrowed={**LAYERS, "diffusers.models.attention_processor.Attention": attention},
)
