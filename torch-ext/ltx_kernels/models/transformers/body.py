"""A decoder's body, for a whole prompt. It makes no dense mask, and waits for the GPU only for padding."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from ...fused import CausalMask, call, value
from ...patching.guards import has_hooks
from ...patching.marks import mark_of
from ...patching.patch import RUN_STOCK, patch
from ...patching.stock_code import defining_class, is_foreign
from ...runtime.generation import coverage
from .attention import study_cache_names

MASKS_SOURCE = "transformers.masking_utils"


def _study(module: Any) -> tuple[Any, ...]:
    return sys.modules[defining_class(module).__module__], *study_cache_names(module)


def _is_a_prompt(self: Any, source: Any, cache: Any) -> bool:
    """Whether the queries are all the keys, and the mask is the usual one."""
    masks = sys.modules[MASKS_SOURCE]
    return (
        not (torch.compiler.is_compiling() or masks.is_tracing())  # a trace or graph must serve any padding
        and not any(each.training and getattr(each, "gradient_checkpointing", False) for each in self.layers)
        and (cache is None or (type(cache) is source.DynamicCache and cache.get_seq_length() == 0))
        and not has_hooks(self.rotary_emb)  # the families differ in how they call it
        and self.config._attn_implementation == "sdpa"
        and coverage.is_causal(self.config)
        and not is_foreign(masks.ALL_MASK_ATTENTION_FUNCTIONS["sdpa"], "sdpa_mask", MASKS_SOURCE)
    )


@patch(
    "no dense mask for a prompt",
    coverage.FORWARDS["Model"].reads,
    *coverage.FORWARDS["Model"].signatures(),
    study=_study,
    is_model=True,
)
def body(
    self: Any, input_ids: Any = None, attention_mask: Any = None, position_ids: Any = None, *args: Any,
    inputs_embeds: Any = None, use_cache: Any = None, **kwargs: Any,
) -> Any:  # fmt: skip
    spec, (source, cache_name, other_cache_name), config = (
        mark_of(self).spec,
        mark_of(self).facts,
        self.config,
    )
    cache, given = kwargs.pop(cache_name, None), inputs_embeds if input_ids is None else input_ids
    if args or other_cache_name in kwargs or (input_ids is None) == (inputs_embeds is None):
        return RUN_STOCK
    if attention_mask is None:
        is_known = position_ids is None  # or they may pack several sequences into a row
    else:
        is_known = type(attention_mask) is Tensor and attention_mask.shape == given.shape[:2]
    if not is_known or given.dim() < 2 or given.shape[1] < 2 or not _is_a_prompt(self, source, cache):
        return RUN_STOCK
    layers, tokens = self.layers[: config.num_hidden_layers], given.shape[1]
    windows = [spec.masked_window(config, index) for index in range(len(layers))]
    is_padded = attention_mask is not None and not attention_mask.all()

    x = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
    x = x * getattr(self, spec.embedding_factor) if spec.embedding_factor else x
    cache = source.DynamicCache(config=config) if use_cache and cache is None else cache
    position_ids = torch.arange(tokens, device=x.device)[None] if position_ids is None else position_ids
    keys = attention_mask.to(x.device, torch.bool)[:, None, None] if is_padded else None
    masks: dict[Any, CausalMask | None] = dict.fromkeys(windows)
    for window in masks:
        if is_padded or (window is not None and window <= tokens):
            stock = source.create_causal_mask if window is None else source.create_sliding_window_causal_mask
            dense = functools.partial(stock, config, x, attention_mask, None)
            masks[window] = CausalMask(keys, window or 0, dense)
    kinds = [(each,) for each in config.layer_types] if spec.has_rope_by_type else [()] * len(layers)
    tables = {kind: self.rotary_emb(x, position_ids, *kind) for kind in set(kinds)}
    inputs = {
        "position_ids": position_ids,
        cache_name: cache,
        **({"use_cache": use_cache} if spec.passes_use_cache else {}),
        **kwargs,
    }
    for layer, window, kind in zip(layers, windows, kinds):
        x = call(layer, x, attention_mask=masks[window], position_embeddings=tables[kind], **inputs)
        x = value(x) if torch.is_grad_enabled() else x  # or backward would keep both terms of the sum
    return source.BaseModelOutputWithPast(last_hidden_state=value(call(self.norm, x)), **{cache_name: cache})
