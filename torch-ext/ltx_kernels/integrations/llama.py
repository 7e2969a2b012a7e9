"""Llama, Mistral, Qwen2 and Qwen3, as in transformers."""

from __future__ import annotations

import inspect
import sys
from typing import Any

import torch
from torch import Tensor, nn

from ..ops.checks import can_broadcast
from ..ops.fp8 import add_rmsnorm_fp8, rmsnorm_fp8
from ..ops.unchecked import add_rmsnorm, attention, linear_glu, norm_rope_qk, rope_qk, swiglu
from ..reference.linear import SILU
from . import fp8
from .choice import keeps_torch_product, takes_fp8, takes_our_attention, takes_our_product
from .diversion import original
from .family import Family
from .forwards import Patch
from .fp8 import Quantized
from .norms import TransformersRMSNorm, fusable_qk_norms, fusable_rmsnorm
from .plain import (
    are_alike,
    are_beside,
    bare_patch,
    is_plain_linear,
    needs_gradients,
    runs_stock,
    takes_quantized,
)
from .products import call_or_quantize, project_onto, project_qkv, quantized_for
from .promotion import promote
from .stock_code import NotStock, StockCode, defining_class, is_foreign, qualified_name, vetted
from .transformers_attention import align_keys, is_causal_call

# transformers renamed the argument between 5.17 and 5.27.
CACHE_NAMES = ("cache", "past_key_values")
SDPA_SOURCE = "transformers.integrations.sdpa_attention"
# What a model passes down to every attention function, and sdpa's ignores.
BYSTANDERS = frozenset(
    ("position_ids", "use_cache", "output_hidden_states", "return_dict", "num_items_in_batch")
)
SILU_CLASSES = ("torch.nn.modules.activation.SiLU", "transformers.activations.SiLUActivation")


def _project_onto(residual: Tensor, layer: nn.Module, x: Tensor | Quantized, fp8: bool) -> Tensor | None:
    is_ours = isinstance(x, Quantized) or (fp8 and takes_fp8(x, layer)) or not keeps_torch_product(x)
    return project_onto(residual, layer, x, fp8) if is_ours else None


class _TakesCache(Patch):
    @classmethod
    def study(cls, module: Any) -> dict[str, Any]:
        parameters = inspect.signature(original(type(module).forward)).parameters
        own, other = CACHE_NAMES if "cache" in parameters else CACHE_NAMES[::-1]
        return {"cache_name": own, "other_cache_name": other}


class Mlp(Patch):
    summary = "SwiGLU"
    signatures = ("x",)
    reads = "gate_proj up_proj down_proj act_fn"
    fp8_layers = "gate_proj up_proj down_proj"

    @classmethod
    def vet(cls, module: Any) -> list[StockCode]:
        if qualified_name(type(module.act_fn)) not in SILU_CLASSES:
            raise NotStock(f"its activation is {type(module.act_fn).__name__}, not SiLU")
        return super().vet(module)

    @classmethod
    def study(cls, module: Any) -> dict[str, Any]:
        return {"silu_class": type(module.act_fn)}

    def __call__(self, x: Tensor) -> Tensor:
        return call_or_quantize(self.module.down_proj, self._gated(x), self.fp8)

    def takes_quantized(self, x: Tensor) -> bool:
        return (
            self.fp8 and self._has_stock_silu() and takes_fp8(x, self.module.gate_proj, self.module.up_proj)
        )

    def add_to(self, residual: Tensor, x: Tensor | Quantized) -> Tensor:
        """`residual + mlp(x)`. The caller gives up `residual`, so the product may accumulate into it."""
        down = self.module.down_proj
        gated = self._gated(x)
        total = _project_onto(residual, down, gated, self.fp8)
        if total is not None:
            return total
        if (
            is_plain_linear(down, gated)
            and down.bias is None
            and are_alike(gated, residual)
            and not needs_gradients(gated, residual, down.weight)
        ):
            residual.view(-1, residual.shape[-1]).addmm_(gated.reshape(-1, gated.shape[-1]), down.weight.t())
            return residual
        return residual + call_or_quantize(down, gated, self.fp8)

    def _has_stock_silu(self) -> bool:
        return type(self.module.act_fn) is self.facts.silu_class and runs_stock(self.module.act_fn)

    def _gated(self, x: Tensor | Quantized) -> Tensor:
        mlp = self.module
        if not self._has_stock_silu():
            return mlp.act_fn(mlp.gate_proj(x)) * mlp.up_proj(x)
        first, second = mlp.gate_proj, mlp.up_proj
        x = quantized_for(x, self.fp8, first, second)
        if isinstance(x, Quantized):
            return fp8.project_glu(first, second, x, SILU)
        if takes_our_product(x, first, second):
            return linear_glu(x, first.weight, first.bias, second.weight, second.bias, SILU, 0)
        gate, up = first(x), second(x)
        return swiglu(*promote(gate, up)) if are_beside(gate, up) else mlp.act_fn(gate) * up


class Attention(_TakesCache):
    summary = "RoPE of q and k, attention"
    signatures = tuple(
        f"hidden_states position_embeddings attention_mask {name} kwargs" for name in CACHE_NAMES
    )
    reads = "q_proj k_proj v_proj o_proj head_dim layer_idx config training attention_dropout scaling"
    fp8_layers = "q_proj k_proj v_proj o_proj"

    @classmethod
    def vet(cls, module: Any) -> list[StockCode]:
        sdpa = sys.modules[SDPA_SOURCE].sdpa_attention_forward
        if is_foreign(sdpa, "sdpa_attention_forward", SDPA_SOURCE):
            raise NotStock("sdpa_attention_forward has been replaced")
        return [*super().vet(module), vetted(sdpa)]

    @classmethod
    def study(cls, module: Any) -> dict[str, Any]:
        return {
            **super().study(module),
            "source": sys.modules[defining_class(module).__module__],
            "sdpa": sys.modules[SDPA_SOURCE].sdpa_attention_forward,
            # Newer releases hand the call's extra arguments to the cache, by a keyword of this name.
            "cache_takes_kwargs": ("kwargs",) in original(type(module).forward).__code__.co_consts,
        }

    def __call__(
        self,
        hidden_states: Tensor | Quantized,
        position_embeddings: Any = None,
        attention_mask: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        if args or self.facts.other_cache_name in kwargs or len(hidden_states.shape) != 3:
            return self.stock(hidden_states, position_embeddings, attention_mask, *args, **kwargs)
        attended, weights = self.heads(hidden_states, position_embeddings, attention_mask, **kwargs)
        return call_or_quantize(self.module.o_proj, attended, self.fp8), weights

    def heads(
        self,
        hidden_states: Tensor | Quantized,
        position_embeddings: Any,
        attention_mask: Tensor | None,
        **kwargs: Any,
    ) -> tuple[Tensor | Quantized, Tensor | None]:
        """All but the output projection."""
        attn = self.module
        cache = kwargs.pop(self.facts.cache_name, None)
        heads = (*hidden_states.shape[:2], -1, attn.head_dim)

        query, key, value = project_qkv(attn.q_proj, attn.k_proj, attn.v_proj, hidden_states, self.fp8)
        query, key = self.rotate(query.view(heads), key.view(heads), *position_embeddings)
        value = value.view(heads).transpose(1, 2)
        if cache is not None:
            extras = {"kwargs": kwargs} if self.facts.cache_takes_kwargs else {}
            key, value = cache.update(key, value, attn.layer_idx, **extras)

        attended, weights = self._attend(query, key, value, attention_mask, kwargs)
        if isinstance(attended, Quantized):
            return attended, weights
        return attended.reshape(*heads[:2], -1).contiguous(), weights

    def takes_quantized(self, x: Tensor) -> bool:
        attn = self.module
        return self.fp8 and x.dim() == 3 and takes_fp8(x, attn.q_proj, attn.k_proj, attn.v_proj)

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, extras: dict[str, Any]
    ) -> tuple[Tensor | Quantized, Tensor | None]:
        """Our kernel stands in for sdpa alone: any other implementation is the user's choice."""
        attn = self.module
        attend = self.facts.source.ALL_ATTENTION_FUNCTIONS.get_interface(
            attn.config._attn_implementation, self.facts.source.eager_attention_forward
        )
        dropout = attn.attention_dropout if attn.training else 0.0
        is_usual = all(
            name in BYSTANDERS or extra is None or extra is False for name, extra in extras.items()
        )
        if attend is self.facts.sdpa and is_usual and not dropout:
            q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
            if takes_our_attention(q, k, v, mask):
                causal = is_causal_call(attn, q.shape[1], mask, extras.get("is_causal"))
                k, v = align_keys(q, k, v, causal)
                if self.fp8 and takes_fp8(q[:, :, 0], attn.o_proj):
                    return fp8.attend(q, k, v, mask, attn.scaling, causal), None
                return attention(q, k, v, mask, None, attn.scaling, causal, 0, False, 0)[0], None
        return attend(
            attn, query, key, value, mask, dropout=dropout, scaling=attn.scaling, **self.window(), **extras
        )

    def window(self) -> dict[str, int | None]:
        return {}

    def rotate(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """From `[B, S, H, D]` to the `[B, H, S, D]` of caches and attention functions."""
        if not _can_rotate(query, key, cos, sin):
            return self.facts.source.apply_rotary_pos_emb(
                query.transpose(1, 2), key.transpose(1, 2), cos, sin
            )
        dtype = torch.promote_types(query.dtype, cos.dtype)  # fp32 under autocast
        query, key = rope_qk(query.to(dtype), key.to(dtype), cos[:, :, None], sin[:, :, None], False)
        return query.transpose(1, 2), key.transpose(1, 2)


def _can_rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> bool:
    return (
        are_alike(query, key)
        and are_beside(query, cos, sin)
        and cos.dim() == 3
        and cos.shape == sin.shape
        and cos.shape[-1] == query.shape[-1]
        and can_broadcast(cos.shape[:2], query.shape[:2])
    )


class MistralAttention(Attention):
    def window(self) -> dict[str, int | None]:
        return {"sliding_window": getattr(self.module.config, "sliding_window", None)}


class Qwen2Attention(Attention):
    reads = Attention.reads + " sliding_window"

    def window(self) -> dict[str, int | None]:
        return {"sliding_window": self.module.sliding_window}


class Qwen3Attention(Qwen2Attention):
    summary = "q/k norm + RoPE, attention"
    reads = Qwen2Attention.reads + " q_norm k_norm"

    def rotate(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        attn = self.module
        norms = fusable_qk_norms(attn.q_norm, attn.k_norm, query, key)
        if norms is None or cos.dtype != query.dtype or not _can_rotate(query, key, cos, sin):
            return super().rotate(attn.q_norm(query), attn.k_norm(key), cos, sin)
        query, key = norm_rope_qk(
            query, key, *norms.weights, cos[:, :, None], sin[:, :, None], norms.eps, False
        )
        return query.transpose(1, 2), key.transpose(1, 2)


class DecoderLayer(_TakesCache):
    summary = "residual + norm"
    signatures = tuple(
        f"hidden_states attention_mask position_ids {name} use_cache position_embeddings kwargs"
        for name in CACHE_NAMES
    )
    reads = "input_layernorm self_attn post_attention_layernorm mlp"

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or self.facts.other_cache_name in kwargs:
            return self.stock(hidden_states, *args, **kwargs)
        layer = self.module
        defaults = {
            "attention_mask": None,
            "position_ids": None,
            self.facts.cache_name: None,
            "use_cache": False,
            "position_embeddings": None,
        }
        kwargs = {**defaults, **kwargs}
        x = self._norm_for(layer.self_attn, layer.input_layernorm, hidden_states)
        patch = bare_patch(layer.self_attn, Attention)
        norm = fusable_rmsnorm(layer.post_attention_layernorm, hidden_states)
        if patch is None or len(x.shape) != 3:
            x = layer.self_attn(hidden_states=x, **kwargs)[0]
        else:
            x, output = patch.heads(x, **kwargs)[0], layer.self_attn.o_proj
            total = None if norm is None else _project_onto(hidden_states, output, x, self.fp8)
            if total is not None:
                x = self._norm_for(layer.mlp, layer.post_attention_layernorm, total)
                return self._add_mlp(total, x)
            x = call_or_quantize(output, x, self.fp8)

        widens = torch.promote_types(hidden_states.dtype, x.dtype) != hidden_states.dtype
        if norm is None or widens or not are_beside(hidden_states, x):
            total = hidden_states + x
            return total + layer.mlp(layer.post_attention_layernorm(total))
        x = x.to(hidden_states.dtype)
        if self.fp8 and takes_quantized(layer.mlp, hidden_states):
            *rows, total = add_rmsnorm_fp8(x, hidden_states, norm.weight, norm.eps)
            x = Quantized(total.dtype, *rows)
        else:
            x, total = add_rmsnorm(x, hidden_states, norm.weight, norm.eps)
        return self._add_mlp(total, x)

    def _norm_for(self, reader: nn.Module, module: nn.Module, x: Tensor) -> Any:
        """`module(x)`, in FP8 if `reader` takes that."""
        if self.fp8 and takes_quantized(reader, x):
            norm = fusable_rmsnorm(module, x)
            if norm is not None:
                return Quantized(x.dtype, *rmsnorm_fp8(x, norm.weight, norm.eps))
        patch = bare_patch(module, TransformersRMSNorm)  # also if a Hub layer has taken its forward
        return module(x) if patch is None else patch(x)

    def _add_mlp(self, total: Tensor, x: Tensor | Quantized) -> Tensor:
        """Nothing else has seen `total`."""
        patch = bare_patch(self.module.mlp, Mlp)
        return total + self.module.mlp(x) if patch is None else patch.add_to(total, x)


def _family(**attentions: type[Patch]) -> Family:
    own: dict[str, type[Patch]] = {}
    for name, attention_patch in attentions.items():
        prefix = f"transformers.models.{name.lower()}.modeling_{name.lower()}.{name}"
        own[prefix + "DecoderLayer"] = DecoderLayer
        own[prefix + "Attention"] = attention_patch
        own[prefix + "MLP"] = Mlp
        own[prefix + "RMSNorm"] = TransformersRMSNorm
    return Family(own, borrowed={})


FAMILY = _family(Llama=Attention, Mistral=MistralAttention, Qwen2=Qwen2Attention, Qwen3=Qwen3Attention)
