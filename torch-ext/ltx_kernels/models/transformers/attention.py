"""What transformers' attention modules share."""

from __future__ import annotations

import inspect
import sys
from typing import Any, NamedTuple

from torch import Tensor, nn

from ... import fused
from ...fused.qk_norm_rope import covers
from ...patching.diversion import original
from ...patching.marks import mark_of
from ...patching.stock_code import Skip, StockCode, defining_class, is_foreign, vetted
from ...runtime.generation.coverage import CACHE_NAMES

SDPA_SOURCE = "transformers.integrations.sdpa_attention"
# What a model passes down to every attention function, and sdpa's ignores.
BYSTANDERS = frozenset(
    ("position_ids", "use_cache", "output_hidden_states", "return_dict", "num_items_in_batch")
)


class Facts(NamedTuple):
    cache_name: str
    other_cache_name: str
    cache_takes_kwargs: bool  # newer releases hand the call's extra arguments to the KV cache
    source: Any  # the Python module of the class
    sdpa: Any
    sdpa_code: StockCode
    eager: Any  # None unless the class has no sdpa
    eager_code: Any

    def function(self, attn: Any) -> Any:
        name = attn.config._attn_implementation
        return self.source.ALL_ATTENTION_FUNCTIONS.get_interface(name, self.source.eager_attention_forward)

    def is_sdpa(self, function: object) -> bool:
        """Any other implementation is the user's choice."""
        return function is self.sdpa and self.sdpa_code.is_intact()

    def is_only_eager(self, function: object) -> bool:
        return function is self.eager and self.eager_code.is_intact()


def study_cache_names(module: nn.Module) -> tuple[str, str]:
    """This release's, then the other's."""
    first, second = CACHE_NAMES
    return (
        (first, second)
        if first in inspect.signature(original(type(module).forward)).parameters
        else (second, first)
    )


def study_attention(module: nn.Module) -> Facts:
    sdpa = sys.modules[SDPA_SOURCE].sdpa_attention_forward
    if is_foreign(sdpa, "sdpa_attention_forward", SDPA_SOURCE):
        raise Skip("sdpa_attention_forward has been replaced")
    takes_kwargs = ("kwargs",) in original(type(module).forward).__code__.co_consts
    owner = defining_class(module)
    source = sys.modules[owner.__module__]
    has_sdpa = getattr(source, owner.__name__.replace("Attention", "PreTrainedModel"))._supports_sdpa
    eager = None if has_sdpa else source.eager_attention_forward
    return Facts(
        *study_cache_names(module), takes_kwargs, source, sdpa, vetted(sdpa), eager, eager and vetted(eager)
    )


def rope_for(
    x: fused.Activation, tables: Any, head_dim: int, promotes: bool = True, may_be_partial: bool = False
) -> fused.Rope | None:
    """From `position_embeddings`, if they are the usual ones."""
    if (
        tables is None
        or tables[0].dim() != 3
        or tables[0].shape != tables[1].shape
        or not (0 < tables[0].shape[2] <= head_dim if may_be_partial else tables[0].shape[2] == head_dim)
    ):
        return None
    span = tables[0].shape[2]
    cos, sin = tables[0].unsqueeze(2), tables[1].unsqueeze(2)
    rope = fused.Rope(cos, sin, span, False, promotes, span < head_dim, rounds_products=True)
    return rope if covers(rope, x) else None


def is_causal_call(
    module: nn.Module, queries: int, mask: Tensor | None, is_causal: bool | None = None
) -> bool:
    if mask is not None or queries == 1:
        return False
    return bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)


def attend(
    attn: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    options: dict[str, Any],
    extras: dict[str, Any],
    needs_weights: bool,
) -> tuple[fused.Activation, Tensor | None]:
    """From `[B, H, S, D]` tensors to the heads side by side, and the weights. The mask implies a window."""
    facts, dropout = mark_of(attn).facts, attn.attention_dropout if attn.training else 0.0
    function = facts.function(attn)

    def stock() -> tuple[Tensor, Tensor | None]:
        out, weights = function(
            attn,
            query,
            key,
            value,
            fused.value(mask),
            dropout=dropout,
            scaling=attn.scaling,
            **options,
            **extras,
        )
        return out.reshape(query.shape[0], query.shape[2], -1).contiguous(), weights

    is_usual = all(name in BYSTANDERS or extra is None or extra is False for name, extra in extras.items())
    heads, softcap = (
        (query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)),
        options.get("softcap"),
    )
    if dropout or not is_usual:
        return stock()
    if not needs_weights and facts.is_only_eager(function):
        return fused.eager_attention(
            *heads, fused.value(mask), attn.scaling, softcap, lambda: stock()[0]
        ), None
    # One release of sdpa ignores a cap, and a later one raises.
    if not facts.is_sdpa(function) or (softcap is not None and "softcap" in function.__code__.co_consts):
        return stock()
    causal = is_causal_call(attn, query.shape[2], mask, extras.get("is_causal"))
    return fused.attention(attn, *heads, mask, attn.scaling, causal, lambda: stock()[0]), None
