"""Linear layers, with what surrounds them, in one launch where they are plain and that is faster.

`owner` is always the patched module whose children they are. Its mark holds the precision.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Optional

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..dispatch import rules
from ..dispatch.rules import Precision
from ..ops import activations, fp8, gemm
from ..ops.activations import GELU_TANH, NO_ACTIVATION, SILU
from ..patching.guards import are_alike, is_autocast, is_plain_tensor, needs_gradients, plain_parameters
from ..patching.marks import mark_of
from ..patching.pending import Activation, like, value
from .fp8_weights import fp8_weight
from .quantized import Quantizable, Quantized, quantized

Parameters = tuple[Tensor, Optional[Tensor]]  # a weight and a bias


def _rows(x: Activation) -> int:
    m = 1
    for size in x.shape[:-1]:
        m *= size
    return m


def _supports(x: Tensor, layers: Sequence[Parameters]) -> bool:
    for weight, bias in layers:
        if not (are_alike(x, weight, bias) and gemm.supports(weight)) or needs_gradients(x, weight, bias):
            return False
    return not is_autocast(x)


def operand(
    precision: Precision, x: Activation, layers: Sequence[Parameters], only_adds: bool = False
) -> tuple[Any, bool]:
    """x as the GEMM over these layers takes it, a `Quantized` or a tensor, and whether that GEMM is ours."""
    m, n = _rows(x), 0
    for weight, _ in layers:
        n += weight.shape[0]
    if precision is Precision.FP8 and fp8.supports(x.shape[-1]):
        is_faster = rules.takes_fp8(like(x), m, n, len(layers))
        if is_faster and _supports(like(x), layers):
            return quantized(x), True
    x = value(x)
    return x, rules.takes_our_gemm(x, m, n, len(layers), only_adds) and _supports(x, layers)


def fp8_operands(
    x: Quantized, layers: Sequence[Any], parameters: Sequence[Parameters]
) -> list[Tensor | None]:
    operands = [x.values, x.scales]
    for layer, (weight, bias) in zip(layers, parameters):
        operands += [*fp8_weight(layer, weight)[:2], bias]
    return operands


def activated(x: Tensor, activation: int) -> Tensor:
    if activation == NO_ACTIVATION or not is_plain_tensor(x):
        return activations.activate(x, activation)
    return activations.silu(x) if activation == SILU else activations.gelu_op(x, activation == GELU_TANH)


class PendingLinear(Quantizable):
    """`activation(layer(x))`, for a plain layer. It lets go of x as soon as it has run."""

    like: Any

    def __init__(self, precision: Precision, layer: Any, parameters: Parameters, x: Activation) -> None:
        self._precision, self._layer, self._parameters = precision, layer, parameters
        self._x: Any = x
        self.activation = NO_ACTIVATION
        self.shape, self.like = (*x.shape[:-1], parameters[0].shape[0]), like(x)

    def is_open(self) -> bool:
        """Whether an epilogue can still be added."""
        return self._x is not None and self.activation == NO_ACTIVATION

    def value(self) -> Tensor:
        if self._x is not None:
            self.like = self._run(*self._take_operand())
        return self.like

    def quantized(self) -> Quantized | None:
        if self._x is None or self.activation == NO_ACTIVATION:
            return None
        x, is_ours = self._take_operand()
        if not isinstance(x, Quantized):
            self.like = self._run(x, is_ours)
            return None
        weight, bias = self._parameters
        operands = (x.values, x.scales, x.norms, *fp8_weight(self._layer, weight), bias)
        return Quantized(x.dtype, *fp8.linear_to_fp8(*operands, self.activation, x.dtype == torch.float16))

    def onto(self, residual: Activation, gate: Sequence[Tensor | None], may_overwrite: Any) -> Tensor | None:
        """`residual + gate * self`, or None if the caller has to add. `gate` is its two terms."""
        weight, bias = self._parameters
        only_adds = bias is None and gate[0] is None
        x, is_ours = self._take_operand(only_adds)
        total = value(residual)  # after x, whose norm may have added it up
        fits = (
            total.shape == self.shape
            and are_alike(total, weight, *gate)
            and not needs_gradients(total, *gate)
        )
        if fits and is_ours:
            return self._run(x, True, (*gate, total))
        if fits and only_adds and may_overwrite() and _supports(x, [self._parameters]):
            total.view(-1, total.shape[-1]).addmm_(x.reshape(-1, x.shape[-1]), weight.t())
            return total
        self.like = self._run(x, is_ours)
        return None

    def _take_operand(self, only_adds: bool = False) -> tuple[Any, bool]:
        x, self._x, self.like = self._x, None, None
        return operand(self._precision, x, [self._parameters], only_adds)

    def _run(self, x: Any, is_ours: bool, epilogue: Sequence[Tensor | None] = (None, None, None)) -> Tensor:
        weight, bias = self._parameters
        if isinstance(x, Quantized):
            operands = fp8_operands(x, [self._layer], [self._parameters])
            return fp8.linear_fp8(*operands, self.activation, *epilogue, x.dtype == torch.float16)
        if is_ours:
            return gemm.linear_op(x, weight, bias, self.activation, *epilogue)
        # cuBLASLt's epilogue is the tanh form; the op has no gradient, and on the CPU it is the erf form.
        if (
            self.activation == GELU_TANH
            and x.is_cuda
            and bias is not None
            and _supports(x, [self._parameters])
        ):
            return torch._addmm_activation(bias, x.reshape(-1, x.shape[-1]), weight.t(), use_gelu=True).view(
                self.shape
            )
        return activated(functional.linear(x, weight, bias), self.activation)


def linear(owner: nn.Module, layer: nn.Module, x: Activation) -> Activation:
    parameters = plain_parameters(layer, nn.Linear)
    if parameters is None:
        return layer(value(x))
    return PendingLinear(mark_of(owner).precision, layer, parameters, x)


def joint_linear(owner: nn.Module, layers: Sequence[nn.Module], x: Activation) -> Sequence[Tensor]:
    """Q, K and V, or K and V, of one input. The two are a context's, which is short and keeps its 16 bits."""
    parameters: Any = [plain_parameters(layer, nn.Linear) for layer in layers]
    if not all(parameters):
        x = value(x)
        return [layer(x) for layer in layers]
    is_qkv = len(layers) == 3
    x, is_ours = operand(mark_of(owner).precision if is_qkv else Precision.NATIVE, x, parameters)
    if isinstance(x, Quantized):
        return fp8.linear_qkv_fp8(*fp8_operands(x, layers, parameters), x.dtype == torch.float16)
    if is_ours:
        return (gemm.linear_qkv if is_qkv else gemm.linear_kv)(x, *sum(parameters, ()))
    return [functional.linear(x, *pair) for pair in parameters]


def linear_of_joined(owner: nn.Module, layer: nn.Module, left: Activation, right: Activation) -> Tensor:
    """`layer` of the two side by side. In 16 bits each meets its own columns of the weight, with no copy.

    A gate and a residual must come after both GEMMs, or the hidden states would be rounded twice.
    """
    first, second, parameters = value(left), value(right), plain_parameters(layer, nn.Linear)
    if parameters is not None and mark_of(owner).precision is Precision.NATIVE and first.shape[-1] % 8 == 0:
        weight, bias = parameters
        if operand(Precision.NATIVE, second, [parameters])[1] and _supports(first, [parameters]):
            partial = gemm.linear_op(
                first, weight[:, : first.shape[-1]], bias, NO_ACTIVATION, None, None, None
            )
            return gemm.linear_op(
                second, weight[:, first.shape[-1] :], None, NO_ACTIVATION, None, None, partial
            )
    return value(linear(owner, layer, torch.cat([first, second], dim=-1)))
