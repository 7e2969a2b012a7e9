"""One token a sample through a decoder layer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..dispatch import rules
from ..ops import attention, decode, norms, weights
from ..patching.linears import Adapter
from .adapters import NO_EPILOGUE, NO_LORA, packed


class StepNorm(NamedTuple):
    weight: Tensor | None = None  # without one there is no norm
    eps: float = 0.0
    unit_offset: bool = False


NO_NORM = StepNorm()


class StepLinear(NamedTuple):
    weight: Tensor
    scales: Tensor | None  # with them the weight has 8 bits
    bias: Tensor | None
    adapters: tuple[Adapter, ...]


class StepLayer(NamedTuple):
    """What a step reads of one layer. Norms come in pairs: of attention and the MLP, or of q and k."""

    norms: tuple[StepNorm, ...]
    post_norms: tuple[StepNorm, ...]
    qkv: tuple[StepLinear, ...]
    head_norms: tuple[StepNorm, ...]
    rope: int | None  # which of the model's tables
    scale: float
    softcap: float  # 0 for none
    window: int  # 0 for none
    out: StepLinear
    glu: tuple[StepLinear, ...]
    activation: int
    down: StepLinear
    residual_factor: float


class StepInputs(NamedTuple):
    """What all layers share."""

    lengths: Tensor  # of the KV cache, with the step's token
    mask: Tensor | None
    ropes: dict[int | None, Sequence[Tensor]]  # cos and sin, by `StepLayer.rope`
    gates: dict[float, Sequence[Tensor | None]]  # the two terms of each residual factor
    zeros: Tensor  # one row


def _modulated(x: Tensor, norm: StepNorm, shift: Tensor, zeros: Tensor) -> Tensor:
    """`norm(x) + shift`."""
    scale, weight = (norm.weight, None) if norm.unit_offset else (zeros, norm.weight)
    return norms.adaln_op(x, scale, None, shift, None, weight, norm.eps, False)


def _normed(x: Tensor, norm: StepNorm, zeros: Tensor) -> Tensor:
    """A launch of its own: under it, the next GEMV already loads its weights."""
    if norm.weight is None:
        return x
    return _modulated(x, norm, zeros, zeros) if norm.unit_offset else norms.rmsnorm_op(x, *norm[:2])


def _operands(x: Tensor, layers: Sequence[StepLinear]) -> tuple[list[Any], tuple[Any, ...]]:
    """The first arguments of a decode op, up to the last layer's bias, and its last, from the adapters on."""
    operands: list[Any] = [x]
    in_place = all(each.scales is None for each in layers) or (
        rules.reads_8_bit_weights(len(x))
        and decode.supports_k(x.shape[1], in_8_bits=True)
        and len({each.weight.dtype for each in layers}) == 1
    )
    for weight, scales, bias, _ in layers:
        is_widened = scales is not None and not in_place
        operands += (
            (weights.dequantize(weight, scales, x.dtype), None, bias)
            if is_widened
            else (weight, scales, bias)
        )
    if not any(each.adapters for each in layers):
        return operands, (*NO_LORA, in_place)
    down, up = packed(layers, x.dtype)
    thin = decode.decode_linear(x, down, None, None, *NO_EPILOGUE, *NO_LORA, False)
    return operands, (thin, up, in_place)


def _add(x: Tensor, update: Tensor, linear: StepLinear, norm: StepNorm, gate: Any, zeros: Tensor) -> Tensor:
    """`x + gate * linear(update)`, or `x + norm(linear(update))`."""
    operands, last = _operands(update, [linear])
    if norm.weight is None:
        return decode.decode_linear(*operands, *gate, x, *last)
    return _modulated(decode.decode_linear(*operands, *NO_EPILOGUE, *last), norm, x, zeros)


def step_layer(layer: StepLayer, x: Tensor, kv_cache: Sequence[Tensor], inputs: StepInputs) -> Tensor:
    """x is `[B, width]`. Its key and value go into the KV cache at `lengths - 1`."""
    lengths, mask, ropes, gates, zeros = inputs
    (q_norm, k_norm), gate = layer.head_norms, gates[layer.residual_factor]
    operands, last = _operands(_normed(x, layer.norms[0], zeros), layer.qkv)
    query = decode.decode_qkv(
        *operands, q_norm.weight, *k_norm, *ropes[layer.rope], *kv_cache, lengths, *last
    )
    operands = [query, *kv_cache, mask, lengths, layer.scale, True, layer.window]
    heads = (
        attention.attention_softcap(*operands, layer.softcap)
        if layer.softcap
        else attention.attention_op(*operands, False)[0]
    )
    x = _add(x, heads.flatten(1), layer.out, layer.post_norms[0], gate, zeros)
    operands, last = _operands(_normed(x, layer.norms[1], zeros), layer.glu)
    gated = decode.decode_glu(*operands, layer.activation, *last)
    return _add(x, gated, layer.down, layer.post_norms[1], gate, zeros)


def step_logits(x: Tensor, norm: StepNorm, head: StepLinear, zeros: Tensor) -> Tensor:
    operands, last = _operands(_normed(x, norm, zeros), [head])
    return decode.decode_linear(*operands, *NO_EPILOGUE, *last)
