"""Linear layers, with their adapters and what surrounds them, in one launch where that is faster.

`owner` is always the patched module whose children they are. Its mark holds the precision.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..ops import activations, fp8, gemm
from ..ops.activations import GELU_TANH, NO_ACTIVATION, SILU
from ..ops.quantized import FP8, Format
from ..patching.guards import are_alike, is_plain_tensor, needs_gradients
from ..patching.linears import Linear
from ..patching.marks import mark_of
from ..patching.pending import Activation, like, value
from .adapters import NO_EPILOGUE, NO_LORA
from .autocast import PendingWide, narrowed
from .gemm import (
    are_trained,
    by_pytorch,
    lora_operands,
    operand,
    parameters_of,
    quantized_operands,
    quantized_parameters,
    read,
    supports,
)
from .quantized import Quantizable, Quantized
from .training import with_gradients


def activated(x: Tensor, activation: int) -> Tensor:
    if activation == NO_ACTIVATION or not is_plain_tensor(x):
        return activations.activate(x, activation)
    return activations.silu(x) if activation == SILU else activations.gelu_op(x, activation == GELU_TANH)


class PendingLinear(Quantizable):
    """`activation(layer(x))`. It lets go of x as soon as it has run."""

    like: Any

    def __init__(self, format: Format | None, layer: Linear, x: Activation) -> None:
        self._format, self._layer, self._layers = format, layer, (layer,)
        self._x: Any = x
        self.activation = NO_ACTIVATION
        self.shape, self.like = (*x.shape[:-1], layer.weight.shape[0]), like(x)

    def is_open(self) -> bool:
        """Whether an epilogue can still be added."""
        return self._x is not None and self.activation == NO_ACTIVATION

    def value(self) -> Tensor:
        if self._x is not None:
            self.like = self._run(*self._take_operand())
        return self.like

    def quantized(self, format: Format) -> Quantized | None:
        if self._x is None or self.activation == NO_ACTIVATION or not format is self._format is FP8:
            return None
        x, is_ours = self._take_operand()
        if not isinstance(x, Quantized):
            self.like = self._run(x, is_ours)
            return None
        lora, ((weight, bias),) = lora_operands(x, self._layers), quantized_parameters(FP8, self._layers)
        operands = (x.values, x.scales, x.norms, *weight, bias, self.activation, *lora)
        return Quantized(FP8, x.dtype, *fp8.linear_to_fp8(*operands, x.dtype == torch.float16))

    def onto(self, residual: Activation, gate: Sequence[Tensor | None], may_overwrite: Any) -> Tensor | None:
        """`residual + gate * self`, or None if the caller has to add. `gate` is its two terms."""
        layer = self._layer
        only_adds = layer.bias is None and gate[0] is None and layer.adapters is None
        x, is_ours = self._take_operand(True, only_adds)
        total = value(residual)  # after x, whose norm may have added it up
        fits = (
            (is_ours or only_adds)
            and total.shape == self.shape
            and (total.dtype, total.device) == (layer.dtype, layer.weight.device)
            and are_alike(total, *gate)
            and not needs_gradients(total, *gate)
        )
        if fits and is_ours:
            return self._run(x, True, (*gate, total))
        if fits and only_adds and may_overwrite() and supports(x, self._layers):
            weight, _ = parameters_of(self._layers)
            total.view(-1, total.shape[-1]).addmm_(x.reshape(-1, x.shape[-1]), weight.t())
            return total
        self.like = self._run(x, is_ours)
        return None

    def _take_operand(self, adds: bool = False, only_adds: bool = False) -> tuple[Any, bool]:
        x, self._x, self.like = self._x, None, None
        has_epilogue = adds or self.activation != NO_ACTIVATION or self._layer.adapters is not None
        return operand(self._format, x, self._layers, has_epilogue, only_adds)

    def _run(self, x: Any, is_ours: bool, epilogue: Sequence[Tensor | None] = NO_EPILOGUE) -> Tensor:
        layer, layers = self._layer, self._layers
        if is_ours:
            rest = (self.activation, *epilogue, *lora_operands(x, layers))
            if isinstance(x, Quantized):
                return x.format.linear(*quantized_operands(x, layers), *rest, x.dtype == torch.float16)
            return gemm.linear_op(x, *parameters_of(layers), *rest)
        # cuBLASLt's epilogue is the tanh form; the op has no gradient, and on the CPU it is the erf form.
        has_epilogue = self.activation == GELU_TANH and layer.bias is not None and layer.adapters is None
        if has_epilogue and x.is_cuda and supports(x, layers):
            weight, bias = parameters_of(layers)
            rows = x.reshape(-1, x.shape[-1])
            return torch._addmm_activation(bias, rows, weight.t(), use_gelu=True).view(self.shape)
        return activated(by_pytorch(x, layer), self.activation)


def linear(owner: nn.Module, layer: nn.Module, x: Activation) -> Activation:
    found = read(layer, x)
    if found is None:
        return layer(value(x))
    if are_trained((found,)):  # at once, so that dropout's masks are drawn in the stock order
        return with_gradients(x, (found,))[0]
    return PendingLinear(mark_of(owner).precision.gemm, found, x)


def call_linear(layer: nn.Module, x: Activation) -> Tensor:
    """`layer(x)` by its own call, whatever the model's precision. It is spared what autocast would round."""
    is_rounded = isinstance(x, PendingWide) and read(layer, x) is not None
    return layer(value(narrowed(x) if is_rounded else x))


def has_effects(layer: nn.Module, x: Activation) -> bool:
    """Whether it matters when the layer runs: it draws random numbers, or runs someone else's code."""
    found = read(layer, x)
    return found is None or found.has_dropout()


def joint_linear(owner: nn.Module, layers: Sequence[nn.Module], x: Activation) -> Sequence[Tensor]:
    """Q, K and V, or K and V, of one input. The two are a context's, which is short and keeps its 16 bits."""
    found: Any = [read(layer, x) for layer in layers]
    if not all(found):
        x = value(x)
        return [layer(x) for layer in layers]
    if are_trained(found):
        return with_gradients(x, found)
    is_qkv = len(layers) == 3
    x, is_ours = operand(mark_of(owner).precision.gemm if is_qkv else None, x, found)
    if not is_ours:
        return [by_pytorch(x, each) for each in found]
    lora = lora_operands(x, found)
    if isinstance(x, Quantized):
        return x.format.linear_qkv(*quantized_operands(x, found), *lora, x.dtype == torch.float16)
    return (gemm.linear_qkv if is_qkv else gemm.linear_kv)(x, *parameters_of(found), *lora)


def linear_of_joined(owner: nn.Module, layer: nn.Module, left: Activation, right: Activation) -> Tensor:
    """`layer` of the two side by side. In 16 bits each meets its own columns of the weight, with no copy.

    A gate and a residual must come after both GEMMs, or the hidden states would be rounded twice.
    """
    first, second = value(left), value(right)
    found, width = read(layer, first, second.shape[-1]), first.shape[-1]
    if (
        found is not None
        and found.adapters is None
        and mark_of(owner).precision.gemm is None
        and width % 8 == 0
        and are_alike(first, second)
        and operand(None, second, [found])[1]
        and supports(first, [found])
    ):
        weight, bias = parameters_of([found])
        partial = gemm.linear_op(first, weight[:, :width], bias, NO_ACTIVATION, *NO_EPILOGUE, *NO_LORA)
        return gemm.linear_op(second, weight[:, width:], None, NO_ACTIVATION, None, None, partial, *NO_LORA)
    return value(linear(owner, layer, torch.cat([first, second], dim=-1)))
