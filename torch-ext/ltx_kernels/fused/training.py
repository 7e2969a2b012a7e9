"""LoRAs that are being trained over frozen layers: one autograd node for the layers of one input."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..dispatch import rules
from ..ops import gemm, lora, weights
from ..ops.registration import applier
from ..patching.guards import are_alike, needs_gradients
from ..patching.linears import Linear
from ..patching.pending import Activation, Pending, value
from .adapters import packing_of
from .autocast import as_gemm_input
from .gemm import by_pytorch


class Recomputable(Pending):
    """`function(*inputs)`, whose inputs backward keeps anyway. A GEMM then need not keep the value."""

    def __init__(self, function: Callable[..., Tensor], *inputs: Tensor) -> None:
        self.function, self.inputs = function, inputs
        self.like = function(*inputs)
        self.shape = self.like.shape

    def value(self) -> Tensor:
        return self.like


def _forward_by_pytorch(
    x: Tensor, given: Tensor | None, layers: Sequence[Linear], packing: tuple[Any, ...]
) -> tuple[Tensor, Tensor, Tensor, list[Tensor]]:
    widths = [each.weight.shape[0] for each in layers]
    down, up = weights.pack_lora(*packing, widths, x.dtype)
    thin = functional.linear(x, down) if given is None else given
    outputs = [functional.linear(x, *layer[:2]) for layer in layers]
    for out, own, own_up in zip(outputs, lora.as_rows(thin).chunk(len(layers), dim=1), up.split(widths)):
        lora.as_rows(out).addmm_(own, own_up.t())
    return thin, down, up, outputs


class _AdaptedLinear(torch.autograd.Function):
    """Takes a `call`, x, its down-projections if dropout came before them, the ups and the downs."""

    @staticmethod
    def forward(ctx: Any, call: Any, x: Tensor, given: Tensor | None, *matrices: Tensor) -> Any:
        layers, packing, is_ours, recipe = call
        bases = [each.weight for each in layers]
        biases = [each.bias for each in layers if each.bias is not None]
        if is_ours and len(biases) in (0, len(bases)):
            down, up, *outputs = lora.lora_linear(x, given, bases, biases, *packing)
            thin = outputs.pop() if given is None else given
        else:
            thin, down, up, outputs = _forward_by_pytorch(x, given, layers, packing)
        function, inputs = (None, (x,)) if recipe is None else (recipe.function, recipe.inputs)
        # No parameter, so that autograd alone decides how long those live.
        ctx.call = packing[2:], is_ours, function
        ctx.save_for_backward(thin, down, up, *bases, *matrices, *(inputs if given is None else ()))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (shares, is_ours, function), (thin, down, up, *saved) = ctx.call, ctx.saved_tensors
        layers, count, wanted = len(grads), len(shares[0]), ctx.needs_input_grad[1:]
        middle, end = layers + count, layers + 2 * count
        bases, ups, downs, inputs = saved[:layers], saved[layers:middle], saved[middle:end], saved[end:]
        if not inputs:  # the downs get theirs through the projections that were given
            x, wanted = None, (*wanted[:-count], *[False] * count)
        else:
            x = inputs[0] if function is None else function(*inputs)
        if torch.is_grad_enabled():  # for a second derivative, what was packed must lead to the adapters
            down, up = weights.pack_lora.reference(downs, ups, *shares, list(map(len, bases)), up.dtype)
            thin = thin if x is None else x @ down.t()
        backward = lora.lora_linear_backward if is_ours else lora.lora_linear_backward.reference
        found = iter(backward(grads, x, thin, down, up, bases, ups, downs, *shares, wanted))
        return None, *[next(found) if each else None for each in wanted]


_adapted_linear = applier(_AdaptedLinear)


def _after_dropout(x: Tensor, layers: Sequence[Linear]) -> Tensor:
    """The down-projections. Each draws its mask as PEFT does, so a seed gives the stock result."""
    by_layer = []
    for layer in layers:
        parts = [x.new_empty(*x.shape[:-1], 0)]
        for each in layer.adapters or ():
            wide = x.to(each.down.dtype)
            parts.append(
                functional.linear(each.dropout(wide) if each.dropout else wide, each.down).to(x.dtype)
            )
        by_layer.append(torch.cat(parts, dim=-1) if len(parts) != 2 else parts[1])
    rank = weights.padded_rank(max(each.shape[-1] for each in by_layer))
    return torch.cat([functional.pad(each, (0, rank - each.shape[-1])) for each in by_layer], dim=-1)


def with_gradients(x: Activation, layers: Sequence[Linear]) -> Sequence[Tensor]:
    """The outputs of one to three layers that `are_trained`."""
    rows = value(as_gemm_input(x))
    recipe = x if type(x) is Recomputable and rows is x.like else None
    is_ours, has_dropout = rules.trains_our_lora(rows), False
    for layer in layers:
        if layer.adapters is None and (needs_gradients(*layer[:2]) or not are_alike(rows, *layer[:2])):
            return [_alone(recipe or rows, each) for each in layers]
        is_ours, has_dropout = is_ours and gemm.supports(layer.weight), has_dropout or layer.has_dropout()
    downs, ups, *_ = packing = packing_of(layers)
    thin = _after_dropout(rows, layers) if has_dropout else None
    return _adapted_linear((layers, packing, is_ours, recipe), rows, thin, *ups, *downs)


def _alone(x: Activation, layer: Linear) -> Tensor:
    return by_pytorch(value(x), layer) if layer.adapters is None else with_gradients(x, [layer])[0]
