"""FLUX.1's blocks, as in diffusers. The model's own forward, with its ControlNet residuals, stays stock."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..ops.unchecked import linear, norm_rope_qk, rope_qk
from ..reference.linear import GELU, GELU_TANH, NO_ACTIVATION
from .choice import takes_our_product
from .diffusers_attention import DispatchingPatch
from .diffusers_layers import LAYERS, add_modulated_feed_forward, per_sample
from .family import Family
from .forwards import Patch
from .hidden import Hidden, add_projection
from .norms import fusable_qk_norms
from .plain import are_alike, are_beside, bare_patch, linear_parameters, needs_gradients, runs_stock
from .products import project, project_qkv

SOURCE = "diffusers.models.transformers.transformer_flux"


class Attention(DispatchingPatch):
    summary = "q/k norm + RoPE, joint attention"
    signatures = ("hidden_states encoder_hidden_states attention_mask image_rotary_emb kwargs",)
    processors: ClassVar = {
        "FluxAttnProcessor": "attn hidden_states encoder_hidden_states attention_mask image_rotary_emb"
    }
    processor_reads = "head_dim added_kv_proj_dim norm_q norm_k norm_added_q norm_added_k to_out to_add_out"

    def __call__(
        self, hidden_states: Tensor, encoder_hidden_states: Tensor | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        attended = self.heads(hidden_states, encoder_hidden_states, *args, **kwargs)
        if attended is None:
            return self.stock(hidden_states, encoder_hidden_states, *args, **kwargs)
        if encoder_hidden_states is None:
            return attended
        text, image = _split(attended, encoder_hidden_states.shape[1])
        return self.output(image), project(self.module.to_add_out, text, self.fp8)

    def heads(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
        **kwargs: Any,
    ) -> Tensor | None:
        """The text's tokens come first."""
        attn, image, text = self.module, hidden_states, encoder_hidden_states
        if kwargs or not self.has_stock_processor() or (text is None) != (attn.added_kv_proj_dim is None):
            return None
        start = 0 if text is None else text.shape[1]
        if not _covers(image_rotary_emb, image, (start + image.shape[1], attn.head_dim)):
            return None
        tables = [table[None, :, None] for table in image_rotary_emb or ()]

        qkv = self._project(image, "to_qkv", "to_q", "to_k", "to_v")
        qkv = self._rotate(attn.norm_q, attn.norm_k, qkv, [table[:, start:] for table in tables])
        if text is not None:
            added = self._project(text, "to_added_qkv", "add_q_proj", "add_k_proj", "add_v_proj")
            added = self._rotate(
                attn.norm_added_q, attn.norm_added_k, added, [table[:, :start] for table in tables]
            )
            qkv = [torch.cat(pair, dim=1) for pair in zip(added, qkv)]
        query, key, value = qkv
        return self.attend(query, key, value, attention_mask).flatten(2)

    def _project(self, x: Tensor, fused: str, q: str, k: str, v: str) -> list[Tensor]:
        """Takes the layers' names: the fused one exists only after `fuse_qkv_projections`."""
        attn = self.module
        if attn.fused_projections:
            parts = project(getattr(attn, fused), x, self.fp8).chunk(3, dim=-1)
        else:
            parts = project_qkv(getattr(attn, q), getattr(attn, k), getattr(attn, v), x, self.fp8)
        return [part.view(*x.shape[:2], -1, attn.head_dim) for part in parts]

    def _rotate(
        self, q_module: nn.Module, k_module: nn.Module, qkv: list[Tensor], tables: list[Tensor]
    ) -> list[Tensor]:
        query, key, value = qkv
        norms = fusable_qk_norms(q_module, k_module, query, key)
        if tables and norms is not None and are_alike(query, key):
            return [*norm_rope_qk(query, key, *norms.weights, *tables, norms.eps, True), value]
        query, key = q_module(query), k_module(key)
        if not tables:
            return [query, key, value]
        if are_alike(query, key):
            return [*rope_qk(query, key, *tables, True), value]
        rotary = [table[0, :, 0] for table in tables]
        return [
            *(self.facts.source.apply_rotary_emb(each, rotary, sequence_dim=1) for each in (query, key)),
            value,
        ]


def _covers(rotary: tuple[Tensor, Tensor] | None, x: Tensor, shape: tuple[int, int]) -> bool:
    return rotary is None or (are_beside(x, *rotary) and all(table.shape == shape for table in rotary))


def _split(attended: Tensor, text_tokens: int) -> tuple[Tensor, Tensor]:
    """A batch of one is not copied."""
    return attended[:, :text_tokens].contiguous(), attended[:, text_tokens:].contiguous()


def _join(text: Tensor, image: Tensor) -> Tensor:
    """Along the tokens. A single block returns the two as parts of one tensor, which needs no copy."""
    if (
        not torch.compiler.is_compiling()
        and not torch.is_grad_enabled()
        and are_alike(text, image)
        and (text.shape[::2], text.stride()) == (image.shape[::2], image.stride())
        and text.untyped_storage() is image.untyped_storage()
        and image.storage_offset() == text.storage_offset() + text.shape[1] * text.stride(1)
    ):
        return text.as_strided((len(text), text.shape[1] + image.shape[1], text.shape[2]), text.stride())
    return torch.cat([text, image], dim=1)


def _saturate(x: Tensor) -> Tensor:
    if x.dtype != torch.float16:
        return x
    largest = torch.finfo(torch.float16).max
    return x.clamp(-largest, largest)


class DoubleBlock(Patch):
    summary = "residual + norm + modulation"
    signatures = ("hidden_states encoder_hidden_states temb image_rotary_emb joint_attention_kwargs",)
    reads = "norm1 norm1_context attn norm2 norm2_context ff ff_context"

    def __call__(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        temb: Tensor,
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
        joint_attention_kwargs: dict[str, Any] | None = None,
    ) -> tuple[Tensor, Tensor]:
        block, attn = self.module, self.module.attn
        image_branch, *image_vectors = block.norm1(hidden_states, emb=temb)
        text_branch, *text_vectors = block.norm1_context(encoder_hidden_states, emb=temb)
        image_gate, *image_modulations = per_sample(*image_vectors)
        text_gate, *text_modulations = per_sample(*text_vectors)
        inputs = {
            "hidden_states": image_branch,
            "encoder_hidden_states": text_branch,
            "image_rotary_emb": image_rotary_emb,
            **(joint_attention_kwargs or {}),
        }
        patch = bare_patch(attn, Attention)
        attended = None if patch is None else patch.heads(**inputs)
        if patch is None or attended is None:
            image_update, text_update, *ip_adapter = attn(**inputs)
            image = Hidden(hidden_states, image_update, image_gate)
            text = Hidden(encoder_hidden_states, text_update, text_gate)
        else:
            text_heads, image_heads = _split(attended, text_branch.shape[1])
            image, ip_adapter = patch.add_output(hidden_states, image_gate, image_heads), []
            text = add_projection(encoder_hidden_states, attn.to_add_out, text_heads, text_gate, self.fp8)

        image_out = add_modulated_feed_forward(block.norm2, block.ff, image, *image_modulations)
        text_out = add_modulated_feed_forward(block.norm2_context, block.ff_context, text, *text_modulations)
        return _saturate(text_out), (image_out + ip_adapter[0] if ip_adapter else image_out)


class SingleBlock(Patch):
    summary = "GELU in the product, no concatenation of the branches"
    signatures = DoubleBlock.signatures
    reads = "norm attn proj_mlp act_mlp proj_out"
    fp8_layers = "proj_mlp proj_out"

    def __call__(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        temb: Tensor,
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
        joint_attention_kwargs: dict[str, Any] | None = None,
    ) -> tuple[Tensor, Tensor]:
        block, text_tokens = self.module, encoder_hidden_states.shape[1]
        x = _join(encoder_hidden_states, hidden_states)
        branch, gate = block.norm(x, emb=temb)
        expanded = self._expand(branch)
        extras = joint_attention_kwargs or {}
        attended = block.attn(hidden_states=branch, image_rotary_emb=image_rotary_emb, **extras)
        x = _saturate(Hidden(x, self._contract(attended, expanded), *per_sample(gate)).value())
        return x[:, :text_tokens], x[:, text_tokens:]

    def _expand(self, x: Tensor) -> Tensor:
        layer, gelu = self.module.proj_mlp, self.module.act_mlp
        if self.fp8 or type(gelu) is not nn.GELU or not runs_stock(gelu) or not takes_our_product(x, layer):
            return gelu(project(layer, x, self.fp8))
        activation = GELU_TANH if gelu.approximate == "tanh" else GELU
        return linear(x, *linear_parameters(layer), activation, None, None, None, 0)

    def _contract(self, attended: Tensor, expanded: Tensor) -> Tensor:
        """`proj_out` of the two side by side: each meets its own columns of the weight.

        The gate and the residual come after both products, or the hidden states would be rounded twice.
        """
        layer, width = self.module.proj_out, attended.shape[-1]
        if (
            self.fp8
            or width % 8
            or not are_alike(expanded, attended)
            or needs_gradients(attended)
            or not takes_our_product(expanded, layer)
        ):
            return project(layer, torch.cat([attended, expanded], dim=2), self.fp8)
        weight, bias = linear_parameters(layer)
        partial = linear(attended, weight[:, :width], bias, NO_ACTIVATION, None, None, None, 0)
        return linear(expanded, weight[:, width:], None, NO_ACTIVATION, None, None, partial, 0)


FAMILY = Family(
    own={
        f"{SOURCE}.FluxTransformerBlock": DoubleBlock,
        f"{SOURCE}.FluxSingleTransformerBlock": SingleBlock,
        f"{SOURCE}.FluxAttention": Attention,
    },
    borrowed=LAYERS,
)
