"""The blocks of LTX-2's audio and video transformer, as in diffusers."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor

from ..ops.unchecked import norm_rope_qk, rope, rope_qk
from .diffusers_attention import DispatchingPatch, add_attention
from .diffusers_layers import LAYERS, add_modulated_feed_forward
from .family import Family
from .forwards import Patch
from .hidden import Hidden, Modulation, modulations, norm_and_modulate
from .ltx_video.rotary import tables_for
from .norms import fusable_qk_norms
from .plain import are_alike, are_beside, has_hooks

SOURCE = "diffusers.models.transformers.transformer_ltx2"
ATTENTION_INPUTS = "hidden_states encoder_hidden_states attention_mask query_rotary_emb key_rotary_emb"


def _for_both_halves(table: Tensor) -> Tensor:
    """From the `[B, H, S, D / 2]` of split RoPE to the `[B, S, H, D]` of our ops."""
    return torch.cat([table.transpose(1, 2)] * 2, dim=-1)


class RotaryTables(Patch):
    """The stock tables, each with a copy in our ops' form riding on it, as LTX-Video's have."""

    summary = "tables laid out once a step"
    signatures = ("coords device",)
    reads = (
        "dim theta modality rope_type double_precision num_attention_heads base_num_frames base_height "
        "base_width"
    )

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        tables = self.stock(*args, **kwargs)
        if has_hooks(self.module) or self.module.dim % 2:  # a hook could change the tables in place
            return tables
        for table in tables:
            if self.module.rope_type == "split":
                table.for_both_halves = _for_both_halves(table)
            else:
                table.one_per_pair = table[..., ::2].contiguous()
        return tables


class Attention(DispatchingPatch):
    summary = "q/k norm + RoPE, attention"
    signatures = (f"{ATTENTION_INPUTS} kwargs",)
    processors: ClassVar = {
        "LTX2AudioVideoAttnProcessor": f"attn {ATTENTION_INPUTS}",
        "LTX2PerturbedAttnProcessor": f"attn {ATTENTION_INPUTS} perturbation_mask all_perturbed",
    }
    processor_reads = "heads rope_type to_gate_logits to_q to_k to_v norm_q norm_k to_out"

    def heads(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        query_rotary_emb: Any = None,
        key_rotary_emb: Any = None,
        *,
        perturbation_mask: Tensor | None = None,
        all_perturbed: Any = None,
        **kwargs: Any,
    ) -> Tensor | None:
        attn = self.module
        if kwargs or perturbation_mask is not None or all_perturbed or not self.has_stock_processor():
            return None
        if attn.rope_type not in ("interleaved", "split"):
            return None
        query, key, value = self.project(hidden_states, encoder_hidden_states)
        if query_rotary_emb is None:
            query, key = attn.norm_q(query), attn.norm_k(key)
        else:
            query, key = self._norm_and_rotate(query, key, query_rotary_emb, key_rotary_emb)
        query, key, value = [each.reshape(*each.shape[:2], attn.heads, -1) for each in (query, key, value)]
        attended = self.attend(query, key, value, self.mask_of_heads(attention_mask, key))
        if attn.to_gate_logits is not None:
            attended = attended * (2 * attn.to_gate_logits(hidden_states).sigmoid())[..., None]
        return attended.flatten(2)

    def _norm_and_rotate(
        self, query: Tensor, key: Tensor, rotary: Any, key_rotary: Any
    ) -> tuple[Tensor, Tensor]:
        attn = self.module
        is_shared = key_rotary is None and query.shape == key.shape and are_alike(query, key)
        tables = self._tables(query, rotary) if is_shared else None
        interleaved = attn.rope_type == "interleaved"
        if tables is not None and interleaved:
            # The norms run across heads. Pairs do not care where a head ends, so a token is one wide head.
            norms = fusable_qk_norms(attn.norm_q, attn.norm_k, query, key)
            if norms is not None:
                wide = (query[:, :, None], key[:, :, None])
                return norm_rope_qk(*wide, *norms.weights, *tables, norms.eps, True)
        query, key = attn.norm_q(query), attn.norm_k(key)
        if tables is None or not are_alike(query, key):
            return self._rotate(query, rotary), self._rotate(key, key_rotary or rotary)
        heads = (*query.shape[:2], tables[0].shape[2], -1)
        return rope_qk(query.view(heads), key.view(heads), *tables, interleaved)

    def _rotate(self, x: Tensor, rotary: Any) -> Tensor:
        tables, interleaved = self._tables(x, rotary), self.module.rope_type == "interleaved"
        if tables is not None:
            return rope(x.view(*x.shape[:2], tables[0].shape[2], -1), *tables, interleaved)
        if interleaved:
            return self.facts.source.apply_interleaved_rotary_emb(x, rotary)
        return self.facts.source.apply_split_rotary_emb(x, rotary)

    def _tables(self, x: Tensor, rotary: Any) -> tuple[Tensor, ...] | None:
        """As the rotary ops take them, if they can."""
        if self.module.rope_type == "interleaved":
            return tables_for(x, rotary)
        cos, sin = rotary
        if cos.dim() != 4 or cos.shape != sin.shape or not are_beside(x, cos, sin):
            return None
        batch, heads, tokens, half = cos.shape
        if x.shape != (batch, tokens, heads * 2 * half):
            return None
        return tuple(
            table.for_both_halves if hasattr(table, "for_both_halves") else _for_both_halves(table)
            for table in rotary
        )


def _modulations(embedding: Tensor, table: Tensor, batch: int) -> list[Modulation]:
    return modulations(embedding.reshape(batch, embedding.shape[1], table.shape[0], -1), table)


class _Stream:
    """The video or the audio on its way through a block. The audio's modules have a prefix."""

    def __init__(self, block: Any, prefix: str, x: Tensor, embedding: Tensor) -> None:
        self.block, self.prefix, self.hidden, self.batch = block, prefix, Hidden(x), x.shape[0]
        # A shift, a scale and a gate each for self-attention, the feed-forward and perhaps the text.
        self.modulations = _modulations(embedding, self.part("scale_shift_table"), self.batch)

    def part(self, name: str) -> Any:
        return getattr(self.block, self.prefix + name)

    def branch(self, norm: Any, scale: Modulation, shift: Modulation) -> Any:
        branch, x = norm_and_modulate(norm, self.hidden, scale, shift)
        self.hidden = Hidden(x)
        return branch

    def add(self, attn: Any, gate: Modulation | None, *args: Any, **kwargs: Any) -> None:
        self.hidden = add_attention(attn, self.hidden.value(), gate, *args, **kwargs)

    def attend_to_self(self, rotary: Any, mask: Tensor | None, perturbation: dict[str, Any]) -> None:
        shift, scale, gate = self.modulations[:3]
        x = self.branch(self.part("norm1"), scale, shift)
        inputs = {"encoder_hidden_states": None, "query_rotary_emb": rotary, "attention_mask": mask}
        self.add(self.part("attn1"), gate, hidden_states=x, **inputs, **perturbation)

    def attend_to_text(
        self, text: Tensor, mask: Tensor | None, embedding: Tensor | None, is_modulated: bool
    ) -> None:
        if self.block.cross_attn_adaln:
            table = self.part("prompt_scale_shift_table")
            if embedding is None:
                text_shift, text_scale = table.to(self.hidden.residual).unbind()
            else:
                text_shift, text_scale = [each.value() for each in _modulations(embedding, table, self.batch)]
            text = text * (1 + text_scale) + text_shift
        if is_modulated:
            shift, scale, gate = self.modulations[6:9]
            x = self.branch(self.part("norm2"), scale, shift)
        else:
            self.hidden = Hidden(self.hidden.value())
            x, gate = self.part("norm2")(self.hidden.residual), None
        inputs = {"encoder_hidden_states": text, "query_rotary_emb": None, "attention_mask": mask}
        self.add(self.part("attn2"), gate, x, **inputs)

    def offer(
        self, norm: Any, table: Tensor, embedding: Tensor, gate_embedding: Tensor
    ) -> tuple[Tensor, Tensor, Modulation]:
        """Its inputs to the audio-to-video and the video-to-audio attention, and the gate of its update."""
        a2v_scale, a2v_shift, v2a_scale, v2a_shift = _modulations(embedding, table[:4], self.batch)
        (gate,) = _modulations(gate_embedding, table[4:], self.batch)
        return self.branch(norm, a2v_scale, a2v_shift), self.branch(norm, v2a_scale, v2a_shift), gate

    def feed_forward(self) -> Tensor:
        shift, scale, gate = self.modulations[3:6]
        return add_modulated_feed_forward(
            self.part("norm3"), self.part("ff"), self.hidden, shift, scale, gate
        )


class Block(Patch):
    summary = "residual + norm + modulation"
    signatures = (
        (
            "hidden_states audio_hidden_states encoder_hidden_states audio_encoder_hidden_states temb "
            "temb_audio temb_ca_scale_shift temb_ca_audio_scale_shift temb_ca_gate temb_ca_audio_gate "
            "temb_prompt temb_prompt_audio video_rotary_emb audio_rotary_emb ca_video_rotary_emb "
            "ca_audio_rotary_emb encoder_attention_mask audio_encoder_attention_mask self_attention_mask "
            "audio_self_attention_mask a2v_cross_attention_mask v2a_cross_attention_mask "
            "use_a2v_cross_attention use_v2a_cross_attention perturbation_mask all_perturbed"
        ),
    )
    reads = (
        "norm1 attn1 norm2 attn2 norm3 ff scale_shift_table prompt_scale_shift_table audio_norm1 audio_attn1 "
        "audio_norm2 audio_attn2 audio_norm3 audio_ff audio_scale_shift_table audio_prompt_scale_shift_table "
        "audio_to_video_norm audio_to_video_attn video_a2v_cross_attn_scale_shift_table video_to_audio_norm "
        "video_to_audio_attn audio_a2v_cross_attn_scale_shift_table perturbed_attn cross_attn_adaln "
        "video_cross_attn_adaln audio_cross_attn_adaln"
    )

    def __call__(
        self,
        hidden_states: Tensor,
        audio_hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        audio_encoder_hidden_states: Tensor,
        temb: Tensor,
        temb_audio: Tensor,
        temb_ca_scale_shift: Tensor,
        temb_ca_audio_scale_shift: Tensor,
        temb_ca_gate: Tensor,
        temb_ca_audio_gate: Tensor,
        temb_prompt: Tensor | None = None,
        temb_prompt_audio: Tensor | None = None,
        video_rotary_emb: Any = None,
        audio_rotary_emb: Any = None,
        ca_video_rotary_emb: Any = None,
        ca_audio_rotary_emb: Any = None,
        encoder_attention_mask: Tensor | None = None,
        audio_encoder_attention_mask: Tensor | None = None,
        self_attention_mask: Tensor | None = None,
        audio_self_attention_mask: Tensor | None = None,
        a2v_cross_attention_mask: Tensor | None = None,
        v2a_cross_attention_mask: Tensor | None = None,
        use_a2v_cross_attention: bool = True,
        use_v2a_cross_attention: bool = True,
        perturbation_mask: Tensor | None = None,
        all_perturbed: Any = None,
    ) -> tuple[Tensor, Tensor]:
        block = self.module
        video = _Stream(block, "", hidden_states, temb)
        audio = _Stream(block, "audio_", audio_hidden_states, temb_audio)
        perturbation = {}
        if block.perturbed_attn:
            perturbation = {"perturbation_mask": perturbation_mask, "all_perturbed": all_perturbed}
        video.attend_to_self(video_rotary_emb, self_attention_mask, perturbation)
        audio.attend_to_self(audio_rotary_emb, audio_self_attention_mask, perturbation)
        video.attend_to_text(
            encoder_hidden_states, encoder_attention_mask, temb_prompt, block.video_cross_attn_adaln
        )
        audio.attend_to_text(
            audio_encoder_hidden_states,
            audio_encoder_attention_mask,
            temb_prompt_audio,
            block.audio_cross_attn_adaln,
        )

        if use_a2v_cross_attention or use_v2a_cross_attention:
            table = block.video_a2v_cross_attn_scale_shift_table
            video_queries, video_keys, video_gate = video.offer(
                block.audio_to_video_norm, table, temb_ca_scale_shift, temb_ca_gate
            )
            table = block.audio_a2v_cross_attn_scale_shift_table
            audio_keys, audio_queries, audio_gate = audio.offer(
                block.video_to_audio_norm, table, temb_ca_audio_scale_shift, temb_ca_audio_gate
            )
            if use_a2v_cross_attention:
                video.add(
                    block.audio_to_video_attn,
                    video_gate,
                    video_queries,
                    encoder_hidden_states=audio_keys,
                    query_rotary_emb=ca_video_rotary_emb,
                    key_rotary_emb=ca_audio_rotary_emb,
                    attention_mask=a2v_cross_attention_mask,
                )
            if use_v2a_cross_attention:
                audio.add(
                    block.video_to_audio_attn,
                    audio_gate,
                    audio_queries,
                    encoder_hidden_states=video_keys,
                    query_rotary_emb=ca_audio_rotary_emb,
                    key_rotary_emb=ca_video_rotary_emb,
                    attention_mask=v2a_cross_attention_mask,
                )
            del video_queries, video_keys  # the feed-forward is where memory peaks
        return video.feed_forward(), audio.feed_forward()


FAMILY = Family(
    own={
        f"{SOURCE}.LTX2VideoTransformerBlock": Block,
        f"{SOURCE}.LTX2Attention": Attention,
        f"{SOURCE}.LTX2AudioVideoRotaryPosEmbed": RotaryTables,
    },
    borrowed=LAYERS,
)
