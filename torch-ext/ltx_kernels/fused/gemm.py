"""One GEMM over the layers that share an input: whose it is, in which precision, and with which operands."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..dispatch import rules
from ..dispatch.limits import VECTOR_BYTES
from ..ops import gemm, weights
from ..ops.activations import NO_ACTIVATION
from ..ops.quantized import E4M3, FP8, Format
from ..patching import linears
from ..patching.guards import (
    are_alike,
    autocast_dtype,
    is_any_autocast,
    is_plain_tensor,
    is_recast,
    needs_gradients,
)
from ..patching.linears import Linear
from ..patching.pending import Activation, like, value
from .adapters import NO_EPILOGUE, NO_LORA, packed
from .autocast import as_gemm_input
from .quantized import Quantized, quantized
from .quantized_weights import Weight, quantized_weight


def read(layer: nn.Module | Linear, x: Activation, more_columns: int = 0) -> Linear | None:
    """None if the layer has to be called, be it only for the error that it raises on x."""
    if isinstance(layer, Linear):  # some of a layer's outputs: see packed.py
        return layer
    if own := linears.usual(layer):
        return Linear(*own, layer)
    is_training = torch.is_grad_enabled()
    try:
        found = linears.read(layer, may_drop=is_training)
    except linears.Unreadable:
        return None
    if found.compute_dtype is None and found.adapters is None:
        return found
    kind, weight = like(x), found.weight
    fits = (
        is_plain_tensor(kind)
        and (autocast_dtype(kind) or kind.dtype, kind.device, x.shape[-1] + more_columns)
        == (found.dtype, weight.device, weight.shape[1])
        and (found.compute_dtype is not None or are_alike(weight, found.bias))
    )
    if not fits or not is_training:
        return found if fits else None
    is_frozen = found.compute_dtype is None and not needs_gradients(weight, found.bias)
    is_known = is_frozen and not torch.compiler.is_compiling() and math.prod(x.shape) > 0
    return found if is_known else None


def rows_of(x: Activation) -> int:
    return math.prod(tuple(x.shape)[:-1])


def are_trained(layers: Sequence[Linear]) -> bool:
    """Whether some have adapters, and gradients are on. `read` has then seen that those layers fit x."""
    if torch.is_grad_enabled():
        for each in layers:
            if each.adapters is not None:
                return True
    return False


def supports(x: Tensor, layers: Sequence[Linear]) -> bool:
    """With all its epilogues, which have no gradients."""
    tensors: list[Tensor | None] = []
    for layer in layers:
        if not gemm.supports(layer.weight):
            return False
        if layer.compute_dtype is None:
            tensors += layer[:2]
    if not are_alike(x, *tensors) or is_recast(x):
        return False
    return not torch.is_grad_enabled() or not (needs_gradients(x, *tensors) or are_trained(layers))


def operand(
    format: Format | None,
    x: Activation,
    layers: Sequence[Linear],
    has_epilogue: bool = False,
    only_adds: bool = False,
) -> tuple[Any, bool]:
    """x as the GEMM over these layers takes it, a `Quantized` or a tensor, and whether that GEMM is ours."""
    if is_any_autocast():
        x = as_gemm_input(x)
    *leading, k = x.shape
    m, n, has_adapters = math.prod(leading), 0, False
    for layer in layers:
        n += layer.weight.shape[0]
        has_adapters = has_adapters or layer.adapters is not None
    if format is not None and format.supports(k):
        is_faster = rules.takes_8_bits(format.name, like(x), m, n, len(layers))
        if is_faster and supports(like(x), layers):
            # An MLP's hidden rows are where memory peaks. Adapters read the 16 bits.
            return quantized(format, x, before_gemm=k > n and not has_adapters), True
    x = value(x)
    if has_adapters and (torch.is_grad_enabled() or not rules.takes_our_lora(x)):
        return x, False
    is_short = k <= rules.MAX_SHORT_K or (m <= rules.MAX_SHORT_M and not only_adds)
    saves_launches = len(layers) > 1 or (has_epilogue and is_short)
    return x, rules.takes_our_gemm(x, m, n, saves_launches, only_adds) and supports(x, layers)


def _feeds_fp8(weight: Tensor) -> bool:
    return weight.dtype == E4M3 and weight.data_ptr() % VECTOR_BYTES == 0


def parameters_of(layers: Sequence[Linear], in_fp8: bool = False) -> Sequence[Any]:
    """Each one's weight and bias. Stored ones are widened, unless an FP8 GEMM takes them as they are."""
    if len(layers) == 1 and layers[0].compute_dtype is None:
        return layers[0][:2]
    parameters: list[Any] = []
    stored: list[int] = []
    dtype = None
    for weight, bias, _, compute_dtype, _, scales in layers:
        if scales is not None:
            parameters += (weights.dequantize(weight, scales, compute_dtype), bias)
            continue
        if compute_dtype is not None and not (in_fp8 and _feeds_fp8(weight)):
            dtype = compute_dtype
            stored += range(len(parameters), len(parameters) + (1 if bias is None else 2))
        parameters += (weight, bias)
    if stored:
        for index, wide in zip(stored, weights.widen([parameters[index] for index in stored], dtype)):
            parameters[index] = wide
    return parameters


def quantized_parameters(format: Format, layers: Sequence[Linear]) -> list[tuple[Weight, Tensor | None]]:
    parameters = parameters_of(layers, in_fp8=format is FP8)
    return [
        (quantized_weight(layer.base, weight) if layer.compute_dtype is None else Weight(weight), bias)
        for layer, weight, bias in zip(layers, parameters[::2], parameters[1::2])
    ]


def quantized_operands(x: Quantized, layers: Sequence[Linear]) -> list[Tensor | None]:
    operands = [x.values, x.scales]
    for weight, bias in quantized_parameters(x.format, layers):
        operands += [weight.values, weight.scales, bias]
    return operands


def lora_operands(x: Any, layers: Sequence[Linear]) -> tuple[Tensor | None, Tensor | None]:
    """For our GEMM: x after the down-projections of all the layers' adapters, and the up-projections."""
    for layer in layers:
        if layer.adapters is not None:
            break
    else:
        return NO_LORA
    down, up = packed(layers, x.dtype)
    if isinstance(x, Quantized) and x.scales is not None:
        rest = (NO_ACTIVATION, *NO_EPILOGUE, *NO_LORA, x.dtype == torch.float16)
        return x.format.linear(x.values, x.scales, down, None, None, *rest), up
    rows = x.values if isinstance(x, Quantized) else x
    return gemm.linear_op(rows, down, None, NO_ACTIVATION, *NO_EPILOGUE, *NO_LORA), up


def by_pytorch(x: Tensor, layer: Linear) -> Tensor:
    weight, bias = parameters_of([layer])
    if layer.adapters is None:
        return functional.linear(x, weight, bias)
    rows, (down, up, scale, _) = x.reshape(-1, x.shape[-1]), layer.adapters[0]
    if len(layer.adapters) > 1 or isinstance(scale, Tensor) or not down.dtype == up.dtype == x.dtype:
        (down, up), scale = packed([layer], x.dtype), 1.0
    # The adapters' term comes first, so that reading it hides under the large GEMM's arithmetic.
    start = rows.new_empty(()) if bias is None else bias
    out = torch.addmm(start, functional.linear(rows, down), up.t(), beta=int(bias is not None), alpha=scale)
    return out.addmm_(rows, weight.t()).view(*x.shape[:-1], weight.shape[0])
