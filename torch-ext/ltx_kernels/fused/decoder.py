"""A decoder layer as data, which drives both a prefill's patches and a decoding step's five launches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Optional

from torch import Tensor

from ..ops import decode
from ..ops.activations import NO_ACTIVATION
from ..ops.attention import attention_op
from ..ops.gemm import linear_op
from ..ops.norms import rmsnorm_op
from .attention import AttentionSpec
from .gemm import NO_LORA

Parameters = tuple[Tensor, Optional[Tensor]]  # a weight and a bias


class DecoderSpec(NamedTuple):
    """The names of a layer's children, and of theirs. Each norm's own spec gives its style."""

    attention_norm: str = "input_layernorm"
    attention: str = "self_attn"
    qkv: AttentionSpec = AttentionSpec(("q_proj", "k_proj", "v_proj"))
    out: str = "o_proj"
    mlp_norm: str = "post_attention_layernorm"
    mlp: str = "mlp"
    glu: tuple[str, ...] = ("gate_proj", "up_proj")  # or one whose outputs lie side by side
    activation: str = "act_fn"
    down: str = "down_proj"
    # From the attention module to the number of keys that a query sees, or None. Absent if no layer slides.
    window: Callable[[Any], int | None] | None = None
    dropouts: tuple[str, ...] = ()  # after attention, and after the MLP
    # Attributes that only some families have.
    has_rope: str = ""  # the attention module's
    residual_factor: str = ""  # the layer's, for both branches
    embedding_factor: str = ""  # the body's
    logits_divisor: str = ""  # the config's
    short_context: str = ""  # the config's: a text that outgrows this length gets a new KV cache


class StepNorm(NamedTuple):
    weight: Tensor | None
    eps: float


class StepLayer(NamedTuple):
    """What a step reads of one layer."""

    attention_norm: StepNorm
    qkv: tuple[Parameters, ...]
    head_norms: tuple[StepNorm, ...]  # of q and k, or none
    has_rope: bool
    scale: float
    window: int  # 0 for none
    out: Parameters
    mlp_norm: StepNorm
    gate: Parameters
    up: Parameters
    activation: int
    down: Parameters
    residual_factor: float


def step_layer(
    layer: StepLayer, x: Tensor, rope: Any, gate: Any, kv_cache: Any, lengths: Tensor, mask: Tensor | None
) -> Tensor:
    """For one token a sample, `[B, width]`, whose key and value go into the KV cache at `lengths - 1`.

    `gate` is the residual factor's two terms.
    """
    q_norm, k_norm = layer.head_norms or (StepNorm(None, 0.0),) * 2
    projections = [each for pair in layer.qkv for each in pair]
    query = decode.norm_qkv_append(
        x, *layer.attention_norm, *projections, q_norm.weight, *k_norm, *rope, *kv_cache, lengths
    )
    heads, _ = attention_op(query, *kv_cache, mask, lengths, layer.scale, True, layer.window, False)
    x = linear_op(heads.flatten(1), *layer.out, NO_ACTIVATION, *gate, x, *NO_LORA)
    gated = decode.norm_linear_glu(x, *layer.mlp_norm, *layer.gate, *layer.up, layer.activation)
    return linear_op(gated, *layer.down, NO_ACTIVATION, *gate, x, *NO_LORA)


def step_logits(x: Tensor, norm: StepNorm, head: Parameters) -> Tensor:
    return linear_op(rmsnorm_op(x, *norm), *head, NO_ACTIVATION, None, None, None, *NO_LORA)
