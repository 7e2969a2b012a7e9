"""What diffusers' attention modules share. Their patches mirror the stock processors."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ... import fused
from ...fused.autocast import as_wide_as
from ...patching.guards import bare_mark, has_hooks
from ...patching.marks import mark_of
from ...patching.patch import Patch, patch
from ...patching.stock_code import Skip, StockCode, defining_class, mirrored, source_of

BACKENDS_SOURCE = "diffusers.models.attention_dispatch"
LINEARS = (
    "to_q to_k to_v to_out.0 to_qkv to_kv add_q_proj add_k_proj add_v_proj to_added_qkv to_added_kv "
    "to_add_out"
)
QKV = ("to_q", "to_k", "to_v")


class Facts(NamedTuple):
    processors: tuple[tuple[type, object, StockCode], ...]  # the stock ones, each with its `__call__`
    source: Any  # their Python module
    backends: Any  # their registry, or None if the processor calls SDPA itself
    native: object  # the default backend's function


def _study(processors: dict[str, str], reads: str, home: str | None, module: Any) -> Facts:
    """Pipelines switch between the stock processors as they run."""
    source = sys.modules[home or defining_class(module).__module__]
    current, known = type(module.processor), []
    if current.__name__ not in processors or current.__module__ != source.__name__:
        raise Skip(f"custom processor {current.__name__}")
    mirrored(current, "__call__", module, (processors[current.__name__],), reads)
    for name in processors.keys() & vars(source).keys():
        processor = getattr(source, name)
        with contextlib.suppress(Skip):
            known.append(
                (
                    processor,
                    processor.__call__,
                    mirrored(processor, "__call__", module, (processors[name],), reads),
                )
            )
    if not hasattr(current, "_attention_backend"):
        return Facts(tuple(known), source, None, None)
    backends = sys.modules[BACKENDS_SOURCE]._AttentionBackendRegistry
    native = backends._backends["native"]
    return Facts(tuple(known), source, backends, native if source_of(native) == BACKENDS_SOURCE else None)


def _head_dim(attn: Any) -> int:
    return attn.inner_dim // attn.heads


def attention_patch(
    summary: str,
    signature: str,
    reads: str,
    home: str | None = None,
    linears: str = LINEARS,
    options: dict[str, Any] | None = None,
    **processors: str,
) -> Callable[..., Patch]:
    """`reads` is of the processors, which are given by name with their signatures.

    `home` is their Python module, if that is not the class's. `options` replace fields of the `Patch`.
    """
    study = functools.partial(_study, processors, reads, home)
    own = {
        "reads": "processor",
        "study": study,
        "is_replayable": _is_all_stock,
        "head_dim": _head_dim,
        **(options or {}),
    }
    return patch(summary, own.pop("reads"), signature, linears=linears, **own)


def has_stock_processor(attn: Any) -> bool:
    processor = type(attn.processor)
    for known, call, code in mark_of(attn).facts.processors:
        if processor is known:
            return processor.__call__ is call and code.is_intact(attn)
    return False


def may_change_its_input(attn: Any) -> bool:
    """Whether a hook or a user's processor gets it."""
    return (
        bare_mark(attn) is None
        or not has_stock_processor(attn)
        or any(has_hooks(each) for each in attn.children())
    )


def _has_default_backend(attn: Any, facts: Facts) -> bool:
    """Any other is the user's choice."""
    if facts.backends is None:
        return True
    is_unset = attn.processor._attention_backend is None and attn.processor._parallel_config is None
    return is_unset and facts.backends.get_active_backend()[1] is facts.native


def _is_all_stock(attn: Any) -> bool:
    return has_stock_processor(attn) and _has_default_backend(attn, mark_of(attn).facts)


def mask_of_heads(attn: Any, mask: Tensor | None, key: Tensor) -> Tensor | None:
    """As `[B, H, 1 or Sq, Sk]`. A mask over the keys is not copied for each head."""
    if mask is None:
        return None
    batch, keys, heads, _ = key.shape
    if mask.shape == (batch, 1, keys):
        return mask[:, None].expand(-1, heads, -1, -1)
    mask = attn.prepare_attention_mask(mask, keys, batch)
    return mask.view(batch, heads, -1, mask.shape[-1])


def attend(
    attn: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, has_all_keys: bool = False
) -> fused.Activation:
    """From `[B, S, H, D]` tensors to the heads side by side.

    `has_all_keys` says that context parallelism gives every rank the whole of k and v.
    """
    facts = mark_of(attn).facts

    def stock() -> Tensor:
        if facts.backends is None:
            heads = (query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2))
            attended = functional.scaled_dot_product_attention(*heads, mask).transpose(1, 2)
        else:
            choices = {
                "backend": attn.processor._attention_backend,
                "parallel_config": None if has_all_keys else attn.processor._parallel_config,
            }
            attended = facts.source.dispatch_attention_fn(query, key, value, attn_mask=mask, **choices)
        return attended.flatten(2).to(query.dtype)

    if _has_default_backend(attn, facts):
        attended = fused.attention(attn, query, key, value, mask, query.shape[-1] ** -0.5, False, stock)
    else:
        attended = stock()
    return attended if query.dtype == torch.float32 else as_wide_as(attn._modules.get("norm_q"), attended)


def to_out(attn: Any, attended: fused.Activation) -> fused.Activation:
    projection, dropout = attn._modules["to_out"]
    return fused.call(dropout, fused.linear(attn, projection, attended))
