"""The decoders that are shaped like Llama, each as a spec for the patches in `llama.py`."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from ...fused import AttentionSpec, NormSpec, norm
from ...fused.decoder import DecoderSpec
from ...patching.patch import Family, Patch
from ...runtime import generation
from .llama import patches_for
from .loss import LossMark

_NORM = Patch(norm, "one pass", "weight variance_epsilon", ("hidden_states",))
LLAMA_NORM = dataclasses.replace(_NORM, spec=NormSpec("variance_epsilon", promotes=True))
OLMO_NORM = dataclasses.replace(_NORM, spec=NormSpec("variance_epsilon", in_fp32=True))
GEMMA_NORM = Patch(norm, "norm and 1 + weight in one pass", "weight", ("x",), spec=NormSpec(unit_offset=True))


def _phi3_widths(attn: Any) -> list[int]:
    keys = attn.num_key_value_heads * attn.head_dim
    return [attn.config.num_attention_heads * attn.head_dim, keys, keys]


LLAMA = DecoderSpec()
MISTRAL = DecoderSpec(window=lambda attn: getattr(attn.config, "sliding_window", None))
QWEN2 = DecoderSpec(window=lambda attn: attn.sliding_window, has_layer_types=True)
HEAD_NORMS = LLAMA.qkv._replace(norms=("q_norm", "k_norm"))
POST_NORMS = ("post_attention_layernorm", "post_feedforward_layernorm")
GEMMA = DecoderSpec(embedding="TextScaledWordEmbedding")
GEMMA2 = QWEN2._replace(
    norms=("input_layernorm", "pre_feedforward_layernorm"),
    post_norms=POST_NORMS,
    passes_use_cache=False,
    embedding=GEMMA.embedding,
    logits_softcap="final_logit_softcapping",
)
OLMO2 = DecoderSpec(
    norms=(), post_norms=POST_NORMS, qkv=HEAD_NORMS._replace(norms_span_heads=True), rope_promotes=False
)
SPECS = {
    "Llama": LLAMA,
    "Mistral": MISTRAL,
    "Ministral": QWEN2,
    "Qwen2": QWEN2,
    "Qwen3": QWEN2._replace(qkv=HEAD_NORMS),
    "SmolLM3": QWEN2._replace(has_rope="use_rope"),
    "Granite": DecoderSpec(
        residual_factor="residual_multiplier",
        embedding_factor="embedding_multiplier",
        logits_divisor="logits_scaling",
    ),
    "Phi3": MISTRAL._replace(
        qkv=AttentionSpec(("qkv_proj",), widths=_phi3_widths),
        glu=("gate_up_proj",),
        activation="activation_fn",
        dropouts=("resid_attn_dropout", "resid_mlp_dropout"),
        short_context="original_max_position_embeddings",
        has_partial_rope=True,
    ),
    "Gemma": GEMMA,
    "Gemma2": GEMMA2._replace(softcap="attn_logit_softcapping"),
    "Gemma3": GEMMA2._replace(
        qkv=HEAD_NORMS._replace(norms_take_heads_first=True), has_rope_by_type=True, body="TextModel"
    ),
    "Olmo2": OLMO2,
    "Olmo3": OLMO2._replace(
        window=QWEN2.window, has_layer_types=True, has_rope_by_type=True, passes_use_cache=False
    ),
}
NORMS = {"Gemma": GEMMA_NORM, "Olmo": OLMO_NORM}  # by the name without its number
MULTIMODAL = "transformers.models.gemma3.modeling_gemma3.Gemma3ForConditionalGeneration"


def _family() -> Family:
    install = functools.partial(generation.install, others=LossMark)
    own, generators = {}, {MULTIMODAL: install}
    for name, spec in SPECS.items():
        prefix = f"transformers.models.{name.lower()}.modeling_{name.lower()}.{name}"
        own.update({prefix + ending: each for ending, each in patches_for(spec).items()})
        own[prefix + "RMSNorm"] = NORMS.get(name.rstrip("23"), LLAMA_NORM)
        generators[prefix + "ForCausalLM"] = install
    return Family(", ".join(SPECS), own, generators=generators)


FAMILY = _family()
