"""The decoders that are shaped like Llama, each as a spec for the patches in `llama.py`."""

from __future__ import annotations

from typing import Any

from ...fused import AttentionSpec
from ...fused.decoder import DecoderSpec
from ...patching.patch import Family
from ...runtime import generation
from .llama import patches_for


def _phi3_widths(attn: Any) -> list[int]:
    keys = attn.num_key_value_heads * attn.head_dim
    return [attn.config.num_attention_heads * attn.head_dim, keys, keys]


LLAMA = DecoderSpec()
MISTRAL = DecoderSpec(window=lambda attn: getattr(attn.config, "sliding_window", None))
QWEN2 = DecoderSpec(window=lambda attn: attn.sliding_window)
SPECS = {
    "Llama": LLAMA,
    "Mistral": MISTRAL,
    "Ministral": QWEN2,
    "Qwen2": QWEN2,
    "Qwen3": QWEN2._replace(qkv=LLAMA.qkv._replace(norms=("q_norm", "k_norm"))),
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
    ),
}


def _family() -> Family:
    own, generators = {}, {}
    for name, spec in SPECS.items():
        prefix = f"transformers.models.{name.lower()}.modeling_{name.lower()}.{name}"
        own.update({prefix + ending: each for ending, each in patches_for(spec).items()})
        generators[prefix + "ForCausalLM"] = generation.install
    return Family(", ".join(SPECS), own, generators=generators)


FAMILY = _family()
