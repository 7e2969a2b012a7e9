"""The blocks of LTX-2's audio and video transformer."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ...fused import Activation, AttentionSpec, add, call, linear, modulations, norm_modulate, qkv, value
from ...fused.norm_modulate import norm_modulate_each
from ...fused.qk_norm_rope import covers, prepare_halves, repeat_pairs, rope_of_halves, rope_of_pairs
from ...fused.residual import summed
from ...fused.sinusoids import tables_of_coords
from ...patching.guards import has_hooks
from ...patching.patch import RUN_STOCK, Family, patch
from .attention import QKV, attend, attention_patch, has_stock_processor, mask_of_heads, to_out
from .layers import LAYERS

SOURCE = "diffusers.models.transformers.transformer_ltx2"
INPUTS = "hidden_states encoder_hidden_states attention_mask query_rotary_emb key_rotary_emb"
SPEC = AttentionSpec(QKV, ("norm_q", "norm_k"), norms_span_heads=True)
PERTURBED, PERTURBED_SPEC = "LTX2PerturbedAttnProcessor", SPEC._replace(projects_values_first=True)
ROPES = {"interleaved": rope_of_pairs, "split": rope_of_halves}


@patch(
    "tables in one launch",
    "dim theta modality rope_type double_precision num_attention_heads base_num_frames base_height "
    "base_width",
)
def rotary_tables(self: Any, coords: Tensor, device: Any = None) -> tuple[Tensor, ...] | None:
    if has_hooks(self):  # a hook could change the tables in place
        return RUN_STOCK
    extents = self.base_num_frames, self.base_height, self.base_width
    extents = extents[: coords.shape[1] if self.modality == "video" else 1]
    fits = self.dim % 2 == 0 and self.rope_type in ROPES and device in (None, coords.device)
    halves = fits and tables_of_coords(coords, extents, self.dim // 2, self.theta, self.double_precision)
    if not halves:
        return RUN_STOCK
    if self.rope_type == "interleaved":
        return tuple([repeat_pairs(each) for each in halves])
    heads = self.num_attention_heads
    return tuple([prepare_halves(each.view(*each.shape[:2], heads, -1).transpose(1, 2)) for each in halves])


@attention_patch(
    "q/k norm + RoPE, attention",
    f"{INPUTS} kwargs",
    "heads rope_type to_gate_logits to_q to_k to_v norm_q norm_k to_out",
    LTX2AudioVideoAttnProcessor=f"attn {INPUTS}",
    LTX2PerturbedAttnProcessor=f"attn {INPUTS} perturbation_mask all_perturbed",
)
def attention(
    self: Any, hidden_states: Activation, encoder_hidden_states: Any = None, attention_mask: Any = None,
    query_rotary_emb: Any = None, key_rotary_emb: Any = None, *, perturbation_mask: Any = None,
    all_perturbed: Any = None, **kwargs: Any,
) -> Activation | None:  # fmt: skip
    x, context, rope, key_rope = hidden_states, encoder_hidden_states, None, None
    if kwargs or not has_stock_processor(self) or self.rope_type not in ROPES:
        return RUN_STOCK
    spec = PERTURBED_SPEC if type(self.processor).__name__ == PERTURBED else SPEC
    if (perturbation_mask is not None or all_perturbed) and spec is SPEC:
        return RUN_STOCK
    if query_rotary_emb is not None:
        rope = ROPES[self.rope_type](*query_rotary_emb)
        key_rope = None if key_rotary_emb is None else ROPES[self.rope_type](*key_rotary_emb)
        if not covers(rope, x) or not covers(
            rope if key_rotary_emb is None else key_rope, x if context is None else context
        ):
            return RUN_STOCK
    gates = None if self.to_gate_logits is None else 2 * self.to_gate_logits(value(x)).sigmoid()
    if all_perturbed is None and perturbation_mask is not None:
        all_perturbed = not perturbation_mask.any()
    if all_perturbed:  # guidance passes the values on in attention's place
        attended = linear(self, self.to_v, x if context is None else context)
    else:
        query, key, values = qkv(self, spec, x, context, heads=self.heads, rope=rope, key_rope=key_rope)
        attended = attend(self, query, key, values, mask_of_heads(self, attention_mask, key))
        if perturbation_mask is not None:
            attended = values.flatten(2).lerp(value(attended), perturbation_mask)
    if gates is not None:
        attended = (value(attended).unflatten(2, (self.heads, -1)) * gates[..., None]).flatten(2)
    return to_out(self, attended)


class Stream:
    """The video or the audio on its way through a block. The audio's modules have a prefix."""

    def __init__(self, block: Any, prefix: str, x: Activation, embedding: Tensor) -> None:
        self.block, self.prefix, self.x = block, prefix, x
        # A shift, a scale and a gate each for self-attention, the MLP and perhaps the text.
        self.modulations = modulations(embedding, self.part("scale_shift_table"))

    def part(self, name: str) -> Any:
        return getattr(self.block, self.prefix + name)

    def attend_to_self(self, rope: Any, mask: Tensor | None, perturbation: dict[str, Any]) -> None:
        shift, scale, gate = self.modulations[:3]
        inputs = {
            "encoder_hidden_states": None,
            "query_rotary_emb": rope,
            "attention_mask": mask,
            **perturbation,
        }
        update = norm_modulate(self.part("norm1"), self.x, scale, shift)
        update = call(self.part("attn1"), hidden_states=update, **inputs)
        self.x = add(self.x, update, gate)

    def attend_to_text(
        self, text: Tensor, mask: Tensor | None, embedding: Tensor | None, is_modulated: bool
    ) -> None:
        if self.block.cross_attn_adaln:
            table = self.part("prompt_scale_shift_table")
            shift, scale = (
                table.to(value(self.x)).unbind()
                if embedding is None
                else map(summed, modulations(embedding, table))
            )
            text = text * (1 + scale) + shift
        if is_modulated:
            shift, scale, gate = self.modulations[6:9]
            update = norm_modulate(self.part("norm2"), self.x, scale, shift)
        else:
            update, gate = call(self.part("norm2"), self.x), None
        update = call(
            self.part("attn2"), update, encoder_hidden_states=text, query_rotary_emb=None, attention_mask=mask
        )
        self.x = add(self.x, update, gate)

    def offer(self, norm: Any, table: Tensor, embedding: Tensor, gate_embedding: Tensor) -> list[Any]:
        """Its inputs to the audio-to-video and the video-to-audio attention, and the gate of its update."""
        a2v_scale, a2v_shift, v2a_scale, v2a_shift = modulations(embedding, table[:4])
        branches = norm_modulate_each(norm, self.x, (a2v_scale, a2v_shift), (v2a_scale, v2a_shift))
        return [*branches, *modulations(gate_embedding, table[4:])]

    def attend_to_other(
        self, attn: Any, gate: Any, queries: Any, keys: Any, ropes: tuple[Any, Any], mask: Any
    ) -> None:
        inputs = {"query_rotary_emb": ropes[0], "key_rotary_emb": ropes[1], "attention_mask": mask}
        self.x = add(self.x, call(attn, queries, encoder_hidden_states=keys, **inputs), gate)

    def feed_forward(self) -> Activation:
        shift, scale, gate = self.modulations[3:6]
        return add(
            self.x, call(self.part("ff"), norm_modulate(self.part("norm3"), self.x, scale, shift)), gate
        )


@patch(
    "residual + norm + modulation",
    "norm1 attn1 norm2 attn2 norm3 ff scale_shift_table prompt_scale_shift_table audio_norm1 audio_attn1 "
    "audio_norm2 audio_attn2 audio_norm3 audio_ff audio_scale_shift_table audio_prompt_scale_shift_table "
    "audio_to_video_norm audio_to_video_attn video_a2v_cross_attn_scale_shift_table video_to_audio_norm "
    "video_to_audio_attn audio_a2v_cross_attn_scale_shift_table perturbed_attn cross_attn_adaln "
    "video_cross_attn_adaln audio_cross_attn_adaln",
)
def block(
    self: Any, hidden_states: Tensor, audio_hidden_states: Tensor, encoder_hidden_states: Tensor,
    audio_encoder_hidden_states: Tensor, temb: Tensor, temb_audio: Tensor, temb_ca_scale_shift: Tensor,
    temb_ca_audio_scale_shift: Tensor, temb_ca_gate: Tensor, temb_ca_audio_gate: Tensor,
    temb_prompt: Any = None, temb_prompt_audio: Any = None, video_rotary_emb: Any = None,
    audio_rotary_emb: Any = None, ca_video_rotary_emb: Any = None, ca_audio_rotary_emb: Any = None,
    encoder_attention_mask: Any = None, audio_encoder_attention_mask: Any = None,
    self_attention_mask: Any = None, audio_self_attention_mask: Any = None,
    a2v_cross_attention_mask: Any = None, v2a_cross_attention_mask: Any = None,
    use_a2v_cross_attention: bool = True, use_v2a_cross_attention: bool = True, perturbation_mask: Any = None,
    all_perturbed: Any = None,
) -> tuple[Activation, Activation]:  # fmt: skip
    video, audio = (
        Stream(self, "", hidden_states, temb),
        Stream(self, "audio_", audio_hidden_states, temb_audio),
    )
    perturbation = (
        {"perturbation_mask": perturbation_mask, "all_perturbed": all_perturbed}
        if self.perturbed_attn
        else {}
    )
    video.attend_to_self(video_rotary_emb, self_attention_mask, perturbation)
    audio.attend_to_self(audio_rotary_emb, audio_self_attention_mask, perturbation)
    video.attend_to_text(
        encoder_hidden_states, encoder_attention_mask, temb_prompt, self.video_cross_attn_adaln
    )
    audio.attend_to_text(
        audio_encoder_hidden_states,
        audio_encoder_attention_mask,
        temb_prompt_audio,
        self.audio_cross_attn_adaln,
    )

    if use_a2v_cross_attention or use_v2a_cross_attention:
        norm, table = self.audio_to_video_norm, self.video_a2v_cross_attn_scale_shift_table
        video_queries, video_keys, video_gate = video.offer(norm, table, temb_ca_scale_shift, temb_ca_gate)
        norm, table = self.video_to_audio_norm, self.audio_a2v_cross_attn_scale_shift_table
        audio_keys, audio_queries, audio_gate = audio.offer(
            norm, table, temb_ca_audio_scale_shift, temb_ca_audio_gate
        )
        if use_a2v_cross_attention:
            ropes, mask = (ca_video_rotary_emb, ca_audio_rotary_emb), a2v_cross_attention_mask
            video.attend_to_other(
                self.audio_to_video_attn, video_gate, video_queries, audio_keys, ropes, mask
            )
        if use_v2a_cross_attention:
            ropes, mask = (ca_audio_rotary_emb, ca_video_rotary_emb), v2a_cross_attention_mask
            audio.attend_to_other(
                self.video_to_audio_attn, audio_gate, audio_queries, video_keys, ropes, mask
            )
        del video_queries, video_keys  # the MLP is where memory peaks
    return video.feed_forward(), audio.feed_forward()


FAMILY = Family(
    "LTX-2",
    own={
        f"{SOURCE}.LTX2VideoTransformer3DModel": None,
        f"{SOURCE}.LTX2VideoTransformerBlock": block,
        f"{SOURCE}.LTX2Attention": attention,
        f"{SOURCE}.LTX2AudioVideoRotaryPosEmbed": rotary_tables,
    },
    borrowed=LAYERS,
)
