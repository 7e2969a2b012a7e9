"""Llama's decoder layer, and that of every family with a spec in `decoders.py`."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from typing import Any

from torch import Tensor

from ...fused import Activation, add_normed, add_scaled, call, glu, linear, qkv
from ...fused.decoder import DecoderSpec
from ...fused.packed import packed_glu, packed_linear
from ...patching.diversion import original
from ...patching.marks import mark_of
from ...patching.patch import RUN_STOCK, Patch, patch
from ...patching.stock_code import Skip, qualified_name
from ...runtime.generation.coverage import CACHE_NAMES
from .attention import attend, rope_for, study_attention, study_cache_names
from .body import body

ACTIVATIONS = (
    "torch.nn.modules.activation.SiLU",
    *(f"transformers.activations.{name}" for name in ("SiLUActivation", "GELUTanh", "GELUActivation")),
)


def _study_mlp(spec: DecoderSpec, module: Any) -> None:
    activation = type(getattr(module, spec.activation))
    if qualified_name(activation) not in ACTIVATIONS:
        raise Skip(f"its activation is {activation.__name__}, not SiLU or GELU")


def _study_layer(module: Any) -> tuple[dict[str, Any], str]:
    """What it passes on to attention unless it is given, and a name for the cache that it does not know."""
    parameters = list(inspect.signature(original(type(module).forward)).parameters.values())[2:-1]
    return {each.name: each.default for each in parameters}, study_cache_names(module)[1]


@patch("gated MLP", "")
def mlp(self: Any, x: Activation) -> Activation:
    spec, children = mark_of(self).spec, self._modules
    gate, up = children[spec.glu[0]], children[spec.glu[1]]
    return linear(self, children[spec.down], glu(self, gate, up, children[spec.activation], x))


@patch("gated MLP", "")
def packed_mlp(self: Any, hidden_states: Activation) -> Activation:
    spec, children = mark_of(self).spec, self._modules
    both = packed_linear(self, children[spec.glu[0]], hidden_states)
    return linear(self, children[spec.down], packed_glu(children[spec.activation], both))


@patch(
    "RoPE of q and k, attention",
    "head_dim layer_idx config training attention_dropout scaling",
    *(f"hidden_states position_embeddings attention_mask {name} kwargs" for name in CACHE_NAMES),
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
    rope = rope_for(
        hidden_states, position_embeddings, self.head_dim, spec.rope_promotes, spec.has_partial_rope
    )
    if args or facts.other_cache_name in kwargs or rope is None:
        return RUN_STOCK
    if spec.has_rope and not getattr(self, spec.has_rope):
        rope = None
    cache = kwargs.pop(facts.cache_name, None)
    query, key, values = [
        each.transpose(1, 2) for each in qkv(self, spec.qkv, hidden_states, head_dim=self.head_dim, rope=rope)
    ]
    if cache is not None:
        key, values = cache.update(
            key, values, self.layer_idx, **({"kwargs": kwargs} if facts.cache_takes_kwargs else {})
        )
    options = {} if spec.window is None else {"sliding_window": spec.window(self)}
    if spec.softcap:
        options["softcap"] = getattr(self, spec.softcap)
    needs_weights = isinstance(
        hidden_states, Tensor
    )  # a layer's patch passes what is pending, and drops them
    attended, weights = attend(self, query, key, values, attention_mask, options, kwargs, needs_weights)
    return linear(self, self._modules[spec.out], attended), weights


@patch(
    "residual + norm",
    "self_attn mlp",
    *(
        f"hidden_states attention_mask position_ids {name} use_cache position_embeddings kwargs"
        for name in CACHE_NAMES
    ),
    *(f"hidden_states position_embeddings attention_mask position_ids {name} kwargs" for name in CACHE_NAMES),
    study=_study_layer,
)
def layer(self: Any, hidden_states: Activation, *args: Any, **kwargs: Any) -> Activation | None:
    spec, (defaults, other_cache_name), children = mark_of(self).spec, mark_of(self).facts, self._modules
    if args or other_cache_name in kwargs:
        return RUN_STOCK
    x, factor = hidden_states, getattr(self, spec.residual_factor) if spec.residual_factor else 1
    for branch in (0, 1):
        update = call(children[spec.norms[branch]], x) if spec.norms else x
        if branch == 0:
            update = call(children[spec.attention], hidden_states=update, **{**defaults, **kwargs})[0]
        else:
            update = call(children[spec.mlp], update)
        update = call(children[spec.dropouts[branch]], update) if spec.dropouts else update
        if spec.post_norms:
            x = add_normed(x, children[spec.post_norms[branch]], update)
        else:
            x = add_scaled(x, update, factor, is_last_use=branch == 1)
    return x


def patches_for(spec: DecoderSpec) -> dict[str, Patch]:
    """By the end of a class's name."""

    def fitted(shared: Patch, linears: tuple[str, ...], *reads: str, **changes: Any) -> Patch:
        names = " ".join((shared.reads, *linears, *reads))
        return dataclasses.replace(shared, spec=spec, reads=names, linears=" ".join(linears), **changes)

    attention_reads = (
        "sliding_window" if spec.window else "",
        "num_key_value_heads" if spec.qkv.widths else "",
    )
    return {
        spec.body: fitted(body, (), spec.embedding_factor),
        "DecoderLayer": fitted(
            layer, (), *spec.norms, *spec.post_norms, *spec.dropouts, spec.residual_factor
        ),
        "Attention": fitted(
            attention,
            (*spec.qkv.projections, spec.out),
            *spec.qkv.norms,
            spec.has_rope,
            spec.softcap,
            *attention_reads,
        ),
        "MLP": fitted(
            mlp if len(spec.glu) == 2 else packed_mlp,
            (*spec.glu, spec.down),
            spec.activation,
            study=functools.partial(_study_mlp, spec),
        ),
    }
