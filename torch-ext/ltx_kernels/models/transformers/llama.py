"""Llama, Mistral, Qwen2 and Qwen3: one decoder, with a spec for each."""

from __future__ import annotations

import dataclasses
from typing import Any

from ...fused import Activation, NormSpec, add, call, glu, linear, norm, qkv
from ...fused.decoder import DecoderSpec
from ...patching.marks import mark_of
from ...patching.patch import RUN_STOCK, Family, Patch, patch
from ...patching.stock_code import Skip, qualified_name
from ...runtime import generation
from ...runtime.generation.coverage import CACHE_NAMES
from .attention import attend, rope_for, study_attention, study_cache_names

LLAMA = DecoderSpec()
QWEN2 = DecoderSpec(window=lambda attn: attn.sliding_window)
SPECS = {
    "Llama": LLAMA,
    "Mistral": DecoderSpec(window=lambda attn: getattr(attn.config, "sliding_window", None)),
    "Qwen2": QWEN2,
    "Qwen3": QWEN2._replace(qkv=LLAMA.qkv._replace(norms=("q_norm", "k_norm"))),
}
RMS_NORM = Patch(
    norm,
    "one pass",
    "weight variance_epsilon",
    ("hidden_states",),
    spec=NormSpec("variance_epsilon", promotes=True),
)
SILU_CLASSES = ("torch.nn.modules.activation.SiLU", "transformers.activations.SiLUActivation")


def _study_mlp(module: Any) -> None:
    if qualified_name(type(module.act_fn)) not in SILU_CLASSES:
        raise Skip(f"its activation is {type(module.act_fn).__name__}, not SiLU")


@patch(
    "SwiGLU", "gate_proj up_proj down_proj act_fn", linears="gate_proj up_proj down_proj", study=_study_mlp
)
def mlp(self: Any, x: Activation) -> Activation:
    spec, children = mark_of(self).spec, self._modules
    gate, up, activation = [children[name] for name in spec.glu]
    return linear(self, children[spec.down], glu(self, gate, up, activation, x))


@patch(
    "RoPE of q and k, attention",
    "q_proj k_proj v_proj o_proj head_dim layer_idx config training attention_dropout scaling",
    *(f"hidden_states position_embeddings attention_mask {name} kwargs" for name in CACHE_NAMES),
    linears="q_proj k_proj v_proj o_proj",
    study=study_attention,
    head_dim=lambda attn: attn.head_dim,
)
def attention(
    self: Any,
    hidden_states: Activation,
    position_embeddings: Any = None,
    attention_mask: Any = None,
    *args: Any,
    **kwargs: Any,
) -> tuple[Activation, Any] | None:
    spec, facts = mark_of(self).spec, mark_of(self).facts
    rope = rope_for(hidden_states, position_embeddings, self.head_dim)
    if args or facts.other_cache_name in kwargs or rope is None:
        return RUN_STOCK
    cache = kwargs.pop(facts.cache_name, None)
    query, key, values = [
        each.transpose(1, 2) for each in qkv(self, spec.qkv, hidden_states, head_dim=self.head_dim, rope=rope)
    ]
    if cache is not None:
        key, values = cache.update(
            key, values, self.layer_idx, **({"kwargs": kwargs} if facts.cache_takes_kwargs else {})
        )
    window = {} if spec.window is None else {"sliding_window": spec.window(self)}
    attended, weights = attend(self, query, key, values, attention_mask, window, kwargs)
    return linear(self, self._modules[spec.out], attended), weights


@patch(
    "residual + norm",
    "input_layernorm self_attn post_attention_layernorm mlp",
    *(
        f"hidden_states attention_mask position_ids {name} use_cache position_embeddings kwargs"
        for name in CACHE_NAMES
    ),
    study=study_cache_names,
)
def layer(self: Any, hidden_states: Activation, *args: Any, **kwargs: Any) -> Activation | None:
    spec, (cache_name, other_cache_name), children = mark_of(self).spec, mark_of(self).facts, self._modules
    if args or other_cache_name in kwargs:
        return RUN_STOCK
    defaults = {
        "attention_mask": None,
        "position_ids": None,
        cache_name: None,
        "use_cache": False,
        "position_embeddings": None,
    }
    update = call(children[spec.attention_norm], hidden_states)
    update = call(children[spec.attention], hidden_states=update, **{**defaults, **kwargs})[0]
    x = add(hidden_states, update)
    update = call(children[spec.mlp], call(children[spec.mlp_norm], x))
    return add(x, update, is_last_use=True)


def _family() -> Family:
    own, generators = {}, {}
    for name, spec in SPECS.items():
        prefix = f"transformers.models.{name.lower()}.modeling_{name.lower()}.{name}"
        reads = " ".join((attention.reads, *spec.qkv.norms, "sliding_window" if spec.window else ""))
        own[prefix + "DecoderLayer"] = dataclasses.replace(layer, spec=spec)
        own[prefix + "Attention"] = dataclasses.replace(attention, spec=spec, reads=reads)
        own[prefix + "MLP"] = dataclasses.replace(mlp, spec=spec)
        own[prefix + "RMSNorm"] = RMS_NORM
        generators[prefix + "ForCausalLM"] = generation.install
    return Family(", ".join(SPECS), own, generators=generators)


FAMILY = _family()
