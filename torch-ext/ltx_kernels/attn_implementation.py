"""Our attention behind transformers' attention interface, with the masks of its "sdpa" implementation."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from .fused.attention import align_keys
from .models.transformers.attention import is_causal_call
from .ops.attention import attention, supports
from .patching.guards import is_autocast

# Arguments that change the result, and that the masks do not stand for.
UNSUPPORTED = ("softcap", "s_aux", "position_bias", "head_mask", "cache", "block_table")


def flash_attn_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """What `attn_implementation="org/ltx-kernels"` calls: from `[B, H, S, D]` to `[B, S, H, D]`."""
    if dropout:
        raise ValueError(f"dropout must be zero with ltx-kernels' attention, got {dropout}")
    for name in UNSUPPORTED:
        if kwargs.get(name) is not None:
            raise ValueError(
                f"{name} is not supported: ltx-kernels' attention takes masks, a scale and grouped heads"
            )
    if is_autocast(query):  # the rotary tables leave q and k wider than v
        query, key = query.to(value.dtype), key.to(value.dtype)
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    causal = is_causal_call(module, query.shape[1], attention_mask, is_causal)
    key, value = align_keys(query, key, value, causal)
    if causal and key.shape[1] < query.shape[1]:
        raise ValueError("key must be at least as long as query for causal attention with no mask")
    out = attention(query, key, value, causal=causal, scale=scaling, mask=attention_mask)
    assert isinstance(out, Tensor)
    return out, None


def supports_flash_attn(config: Any = None) -> bool:
    """Whether a model of this config can use `flash_attn_forward`."""
    if config is None:
        return True
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return supports(head_dim) and not getattr(config, "attn_logit_softcapping", None)
