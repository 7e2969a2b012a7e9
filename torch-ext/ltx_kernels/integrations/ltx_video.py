"""LTX-Video's transformer, as in diffusers."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..ops.checks import can_broadcast
from ..ops.unchecked import adaln, add_adaln, attention, gated_add, gelu, linear, norm_rope_qk, rope_qk
from ..reference.linear import GELU, GELU_TANH
from .choice import takes_our_attention, takes_our_product
from .family import Family
from .forwards import Patch, code_objection
from .norms import DiffusersRMSNorm, TorchLayerNorm, TorchRMSNorm, fusable_norm, fusable_rmsnorm
from .plain import (
    are_alike,
    are_beside,
    bare_patch,
    has_hooks,
    is_plain_linear,
    is_plain_tensor,
    needs_gradients,
    runs_stock,
)
from .products import project, project_onto, project_qkv

SOURCE = "diffusers.models.transformers.transformer_ltx"


class Modulation(NamedTuple):
    """A scale, shift or gate that the kernels make as `values + table`, so the sum is never stored."""

    values: Tensor
    table: Tensor

    def value(self) -> Tensor:
        return self.table + self.values


class Hidden(NamedTuple):
    """`residual + gate * update`, left for the next norm to add up on its way."""

    residual: Tensor
    update: Tensor | None = None
    gate: Modulation | None = None

    def is_uniform(self) -> bool:
        return are_alike(self.residual, self.update, *(self.gate or ())) and (
            self.update is None or self.update.shape == self.residual.shape
        )

    def value(self) -> Tensor:
        if self.update is None:
            return self.residual
        if self.gate is None:
            return self.residual + self.update
        if self.is_uniform():
            return gated_add(self.update, self.residual, *self.gate)
        return self.residual + self.update * self.gate.value()


def _is_idle_dropout(module: Any) -> bool:
    return type(module) is nn.Dropout and not (module.training and module.p) and runs_stock(module)


def _add_projection(residual: Tensor, layer: nn.Module, x: Tensor, gate: Modulation | None) -> Hidden:
    total = project_onto(residual, layer, x, *(gate or ()))
    return Hidden(residual, layer(x), gate) if total is None else Hidden(total)


def _modulations(embedding: Tensor, table: Tensor) -> list[Modulation]:
    """From `[B, 1 or S, n or 1, D]` and `[n, D]`, as views."""
    rows = table.to(embedding.device).unbind()
    values = embedding.expand(-1, -1, len(rows), -1).unbind(2)
    return [Modulation(*pair) for pair in zip(values, rows)]


def _norm_and_modulate(
    module: nn.Module, hidden: Hidden, scale: Modulation, shift: Modulation
) -> tuple[Tensor, Tensor]:
    """Returns the modulated norm of the hidden states, and the hidden states."""
    x = hidden.residual
    norm = fusable_norm(module, x)
    if norm is None or not hidden.is_uniform() or not are_alike(x, *scale, *shift):
        x = hidden.value()
        return module(x) * (1 + scale.value()) + shift.value(), x
    if hidden.update is None:
        return adaln(x, *scale, *shift, *norm), x
    return add_adaln(hidden.update, x, *(hidden.gate or (None, None)), *scale, *shift, *norm)


class RotaryTables(Patch):
    """The stock tables, with a copy that has one value a pair riding on each.

    Whatever makes new tensors of them, as context parallelism does, sheds the copy.
    """

    summary = "tables without duplicates"
    signatures = ("hidden_states num_frames height width rope_interpolation_scale video_coords",)
    reads = "dim theta base_num_frames base_height base_width"

    def __call__(
        self,
        hidden_states: Tensor,
        num_frames: int | None = None,
        height: int | None = None,
        width: int | None = None,
        rope_interpolation_scale: Any = None,
        video_coords: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        geometry = (num_frames, height, width, rope_interpolation_scale, video_coords)
        if has_hooks(self.module) or self.module.dim % 2:  # a hook could change the tables in place
            return self.stock(hidden_states, *geometry)
        scales = () if rope_interpolation_scale is None else rope_interpolation_scale
        shared = video_coords is None and not any(isinstance(each, Tensor) and each.dim() for each in scales)
        tables = []
        for table in self.stock(hidden_states[:1] if shared else hidden_states, *geometry):
            full = table.expand(hidden_states.shape[0], -1, -1) if shared else table
            full.one_per_pair = table[..., ::2].contiguous()
            tables.append(full)
        return tuple(tables)


def _tables_for(query: Tensor, tables: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor] | None:
    """As the rotary ops take them, if they can."""
    cos, sin = tables
    fits = cos.dim() == 3 and cos.shape == sin.shape and cos.shape[-1] == query.shape[-1]
    if not (fits and are_beside(query, cos, sin) and can_broadcast(cos.shape, query.shape)):
        return None
    compact_cos, compact_sin = getattr(cos, "one_per_pair", None), getattr(sin, "one_per_pair", None)
    if compact_cos is not None and compact_sin is not None:
        cos, sin = compact_cos, compact_sin
    return cos[:, :, None], sin[:, :, None]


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
        return attn.to_out[1](project(attn.to_out[0], attended))

    def add_to(self, residual: Tensor, gate: Modulation | None, *inputs: Any) -> Hidden:
        """`residual + gate * attn(*inputs)`."""
        projection, dropout = self.module.to_out
        if not self._has_stock_processor() or not _is_idle_dropout(dropout):
            return Hidden(residual, self(*inputs), gate)
        return _add_projection(residual, projection, self._heads(*inputs), gate)

    def _has_stock_processor(self) -> bool:
        return type(self.module.processor) is self.source.LTXVideoAttnProcessor

    def _heads(
        self, x: Tensor, context: Tensor | None, mask: Tensor | None, rotary: tuple[Tensor, Tensor] | None
    ) -> Tensor:
        attn = self.module
        if context is None:
            query, key, value = project_qkv(attn.to_q, attn.to_k, attn.to_v, x)
        else:
            query, key, value = project(attn.to_q, x), attn.to_k(context), attn.to_v(context)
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
        tables = _tables_for(query, rotary) if query.shape == key.shape and are_alike(query, key) else None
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


class ProjectAndGelu(Patch):
    summary = "GELU in the product"
    signatures = ("hidden_states",)
    reads = "proj"

    def __call__(self, hidden_states: Tensor) -> Tensor:
        module, x = self.module, hidden_states
        proj, tanh = module.proj, module.approximate == "tanh"
        if takes_our_product(x, proj):
            return linear(x, proj.weight, proj.bias, GELU_TANH if tanh else GELU, None, None, None, 0)
        # cuBLASLt's epilogue is the tanh form; the op has no gradient, and on the CPU it is the erf form.
        if (
            tanh
            and x.is_cuda
            and is_plain_linear(proj, x)
            and proj.bias is not None
            and not needs_gradients(x, proj.weight, proj.bias)
        ):
            rows = torch._addmm_activation(
                proj.bias, x.reshape(-1, x.shape[-1]), proj.weight.t(), use_gelu=True
            )
            return rows.view(*x.shape[:-1], rows.shape[-1])
        projected = proj(x)
        return gelu(projected, tanh) if is_plain_tensor(projected) else module.gelu(projected)


class FeedForward(Patch):
    summary = "gate + residual in the product"
    signatures = ("hidden_states args kwargs",)
    reads = "net"

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.stock(*args, **kwargs)

    def add_to(self, residual: Tensor, gate: Modulation, x: Tensor) -> Hidden:
        """`residual + gate * ff(x)`."""
        *layers, last = self.module.net
        for layer in layers:
            x = layer(x)
        return _add_projection(residual, last, x, gate)


def _add_attention(
    module: nn.Module,
    residual: Tensor,
    gate: Modulation | None,
    x: Tensor,
    text: Tensor | None,
    mask: Tensor | None,
    rotary: Any,
) -> Hidden:
    patch = bare_patch(module, Attention)
    if patch is not None:
        return patch.add_to(residual, gate, x, text, mask, rotary)
    # Hooks see the arguments as the stock block passes them.
    if text is None:
        return Hidden(
            residual, module(hidden_states=x, encoder_hidden_states=None, image_rotary_emb=rotary), gate
        )
    return Hidden(
        residual, module(x, encoder_hidden_states=text, image_rotary_emb=None, attention_mask=mask), gate
    )


class Block(Patch):
    summary = "residual + norm + modulation"
    signatures = ("hidden_states encoder_hidden_states temb image_rotary_emb encoder_attention_mask",)
    reads = "norm1 attn1 norm2 attn2 ff scale_shift_table"

    def __call__(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        temb: Tensor,
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
        encoder_attention_mask: Tensor | None = None,
    ) -> Tensor:
        context = (encoder_hidden_states, temb, image_rotary_emb, encoder_attention_mask)
        return self.advance(Hidden(hidden_states), *context).value()

    def advance(
        self,
        hidden: Hidden,
        text: Tensor,
        temb: Tensor,
        rotary: tuple[Tensor, Tensor] | None,
        mask: Tensor | None,
    ) -> Hidden:
        block = self.module
        table = block.scale_shift_table
        shift1, scale1, gate1, shift2, scale2, gate2 = _modulations(
            temb.reshape(hidden.residual.shape[0], temb.shape[1], table.shape[0], -1), table
        )
        branch, x = _norm_and_modulate(block.norm1, hidden, scale1, shift1)
        x = _add_attention(block.attn1, x, gate1, branch, None, None, rotary).value()
        del branch
        hidden = _add_attention(block.attn2, x, None, x, text, mask, None)
        branch, x = _norm_and_modulate(block.norm2, hidden, scale2, shift2)
        del hidden  # the feed-forward is where memory peaks
        feed_forward = bare_patch(block.ff, FeedForward)
        if feed_forward is None:
            return Hidden(x, block.ff(branch), gate2)
        return feed_forward.add_to(x, gate2, branch)


class Transformer(Patch):
    summary = "residuals carried into the next norm"
    signatures = (
        (
            "hidden_states encoder_hidden_states timestep encoder_attention_mask num_frames height width "
            "rope_interpolation_scale video_coords attention_kwargs return_dict"
        ),
    )
    reads = (
        "rope proj_in time_embed caption_projection transformer_blocks scale_shift_table norm_out proj_out "
        "gradient_checkpointing _gradient_checkpointing_func"
    )

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.output_class = sys.modules[SOURCE].Transformer2DModelOutput

    def __call__(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        timestep: Tensor,
        encoder_attention_mask: Tensor | None,
        num_frames: int | None = None,
        height: int | None = None,
        width: int | None = None,
        rope_interpolation_scale: Any = None,
        video_coords: Tensor | None = None,
        attention_kwargs: dict[str, Any] | None = None,
        return_dict: bool = True,
    ) -> Any:
        model, mask = self.module, encoder_attention_mask
        geometry = (num_frames, height, width, rope_interpolation_scale, video_coords)
        # The stock forward scales LoRAs and sets up checkpoints; the blocks' patches run under it.
        if attention_kwargs or (model.gradient_checkpointing and torch.is_grad_enabled()):
            inputs = (hidden_states, encoder_hidden_states, timestep, mask, *geometry)
            return self.stock(*inputs, attention_kwargs=attention_kwargs, return_dict=return_dict)

        rotary = model.rope(hidden_states, *geometry)
        if mask is not None and mask.dim() == 2:
            mask = ((1 - mask.to(hidden_states.dtype)) * -10000.0)[:, None]
        hidden = Hidden(model.proj_in(hidden_states))
        batch, _, channels = hidden.residual.shape
        embeddings = model.time_embed(
            timestep.flatten(), batch_size=batch, hidden_dtype=hidden.residual.dtype
        )
        temb, final_temb = (each.view(batch, -1, each.shape[-1]) for each in embeddings)
        text = model.caption_projection(encoder_hidden_states).view(batch, -1, channels)

        for block in model.transformer_blocks:
            patch = bare_patch(block, Block)
            if patch is not None:
                hidden = patch.advance(hidden, text, temb, rotary, mask)
                continue
            hidden = Hidden(hidden.value())
            hidden = Hidden(
                block(
                    hidden_states=hidden.residual,
                    encoder_hidden_states=text,
                    temb=temb,
                    image_rotary_emb=rotary,
                    encoder_attention_mask=mask,
                )
            )

        shift, scale = _modulations(final_temb[:, :, None], model.scale_shift_table)
        sample = model.proj_out(_norm_and_modulate(model.norm_out, hidden, scale, shift)[0])
        return self.output_class(sample=sample) if return_dict else (sample,)


FAMILY = Family(
    own={
        f"{SOURCE}.LTXVideoTransformer3DModel": Transformer,
        f"{SOURCE}.LTXVideoTransformerBlock": Block,
        f"{SOURCE}.LTXAttention": Attention,
        f"{SOURCE}.LTXVideoRotaryPosEmbed": RotaryTables,
    },
    borrowed={
        "diffusers.models.attention.FeedForward": FeedForward,
        "diffusers.models.activations.GELU": ProjectAndGelu,
        "diffusers.models.normalization.RMSNorm": DiffusersRMSNorm,
        "torch.nn.modules.normalization.RMSNorm": TorchRMSNorm,
        "torch.nn.modules.normalization.LayerNorm": TorchLayerNorm,
    },
)
