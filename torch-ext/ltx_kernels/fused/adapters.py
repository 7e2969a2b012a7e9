"""LoRAs that are being trained over frozen layers: their forward is our GEMM, and their backward cuBLAS's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..ops import gemm, weights
from ..ops.registration import applier
from ..patching.linears import Linear
from ..patching.pending import Pending

NO_EPILOGUE = (None, None, None)  # no gate, gate table or residual
NO_LORA = (None, None)


def _packing(layers: Sequence[Any]) -> tuple[Any, ...]:
    """`pack_lora`'s first five arguments."""
    downs, ups, scales, _ = zip(*[each for layer in layers for each in layer.adapters or ()])
    counts = [len(each.adapters or ()) for each in layers]
    if not any(isinstance(each, Tensor) for each in scales):
        return downs, ups, scales, (), counts
    device_scales = [torch.as_tensor(each, dtype=torch.float32, device=ups[0].device) for each in scales]
    return downs, ups, [1.0] * len(scales), device_scales, counts


def packed(layers: Sequence[Any], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The down- and up-projections of all the layers' adapters: see `pack_lora`."""
    return weights.pack_lora(*_packing(layers), [each.weight.shape[0] for each in layers], dtype)


class Recomputable(Pending):
    """`function(*inputs)`, whose inputs backward keeps anyway. A GEMM then need not keep the value."""

    def __init__(self, function: Callable[..., Tensor], *inputs: Tensor) -> None:
        self.function, self.inputs = function, inputs
        self.like = function(*inputs)
        self.shape = self.like.shape

    def value(self) -> Tensor:
        return self.like


class _Term(NamedTuple):
    """One adapter. It holds no parameter, so that autograd alone decides how long those live."""

    layer: int
    start: int  # among its layer's columns
    end: int
    scale: Any


def _gradient(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """`left^T right`. An fp32 adapter's is never rounded to 16 bits, where fp16 would lose it."""
    if dtype != torch.float32 or left.dtype == dtype:
        return left.t().mm(right)
    return torch.mm(left.t(), right, dtype) if left.is_cuda else left.t().float().mm(right.float())


class _AdaptedLinear(torch.autograd.Function):
    """Takes x, its down-projections if dropout came before them, and then each adapter's two matrices."""

    @staticmethod
    def forward(ctx: Any, layers: Sequence[Linear], is_ours: bool, recipe: Any, x: Tensor, *rest: Any) -> Any:
        given, *matrices = rest
        bases = [each.weight for each in layers]
        biases = [each.bias for each in layers if each.bias is not None]
        if is_ours and len(biases) in (0, len(bases)):
            down, up, *outputs = gemm.lora_linear(x, given, bases, biases, *_packing(layers))
            thin = outputs.pop() if given is None else given
        else:
            down, up = packed(layers, x.dtype)
            thin = functional.linear(x, down) if given is None else given
            outputs = [functional.linear(x, *layer[:2]) for layer in layers]
            ups = up.split([each.shape[-1] for each in outputs])
            for out, own, own_up in zip(outputs, _rows(thin).chunk(len(layers), dim=1), ups):
                _rows(out).addmm_(own, own_up.t())
        ctx.terms, ctx.is_given, ctx.count = _terms(layers), given is not None, len(layers)
        ctx.function, inputs = (None, (x,)) if recipe is None else (recipe.function, recipe.inputs)
        ctx.save_for_backward(thin, down, up, *bases, *matrices, *inputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        thin, down, up, *rest = ctx.saved_tensors
        terms, end = ctx.terms, ctx.count + 2 * len(ctx.terms)
        bases, matrices, inputs = rest[: ctx.count], rest[ctx.count : end], rest[end:]
        rank, wants_x, wanted = up.shape[1], ctx.needs_input_grad[3], ctx.needs_input_grad[5:]
        shape, rows = grads[0].shape[:-1], [_rows(each) for each in grads]
        x = None if ctx.is_given else _rows(inputs[0] if ctx.function is None else ctx.function(*inputs))
        if torch.is_grad_enabled():  # for a second derivative, what was packed must lead to the adapters
            down, up = _packed_with_gradients(terms, matrices, bases, rank, up.dtype)
            thin = thin if x is None else x @ down.t()

        ups, thins = [up], [_rows(thin)]
        if ctx.count > 1:
            ups = up.split_with_sizes([each.shape[0] for each in bases])
            thins = [*thins[0].chunk(ctx.count, dim=1)]
        grad_thins = [grad.mm(own) for grad, own in zip(rows, ups)]
        grad_thin = grad_thins[0] if ctx.count == 1 else torch.cat(grad_thins, dim=1)
        grad_x = None
        if wants_x:
            grad_x = rows[0].mm(bases[0]) if x is None else grad_thin.mm(down).addmm_(rows[0], bases[0])
            for grad, base in zip(rows[1:], bases[1:]):
                grad_x.addmm_(grad, base)

        dtype = functools.reduce(torch.promote_types, [each.dtype for each in matrices])
        grad_down = _gradient(grad_thin, x, dtype) if x is not None and any(wanted[::2]) else None
        of_matrices: list[Tensor | None] = []
        for (layer, start, stop, scale), wants_down, wants_up in zip(terms, wanted[::2], wanted[1::2]):
            grad_up = _gradient(rows[layer], _part(thins[layer], 1, start, stop), dtype) if wants_up else None
            of_matrices += [
                _part(grad_down, 0, layer * rank + start, layer * rank + stop)
                if wants_down and grad_down is not None
                else None,
                grad_up
                if grad_up is None or (not isinstance(scale, Tensor) and scale == 1)
                else grad_up * scale,
            ]
        of_inputs = [
            None if each is None else each.view(*shape, each.shape[1])
            for each in (grad_x, grad_thin if ctx.is_given else None)
        ]
        return None, None, None, *of_inputs, *of_matrices


_adapted_linear = applier(_AdaptedLinear)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _part(x: Tensor, dim: int, start: int, stop: int) -> Tensor:
    """The step waits for Python, so a single adapter is spared the view."""
    return x if stop - start == x.shape[dim] else x.narrow(dim, start, stop - start)


def _terms(layers: Sequence[Linear]) -> list[_Term]:
    terms = []
    for index, layer in enumerate(layers):
        start = 0
        for each in layer.adapters or ():
            terms.append(_Term(index, start, start + each.down.shape[0], each.scale))
            start = terms[-1].end
    return terms


def _packed_with_gradients(
    terms: list[_Term], matrices: list[Tensor], bases: list[Tensor], rank: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    down = bases[0].new_zeros(len(bases), rank, bases[0].shape[1], dtype=dtype)
    ups = [down.new_zeros(len(each), rank) for each in bases]
    for (layer, start, end, scale), own_down, own_up in zip(terms, matrices[::2], matrices[1::2]):
        down[layer, start:end], ups[layer][:, start:end] = own_down, own_up * scale
    return down.flatten(0, 1), torch.cat(ups)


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


def with_gradients(x: Tensor, layers: Sequence[Linear], is_ours: bool, recipe: Recomputable | None) -> Any:
    """The outputs of one to three frozen layers, of which some have adapters."""
    adapters = [each for layer in layers for each in layer.adapters or ()]
    thin = _after_dropout(x, layers) if any(each.dropout for each in adapters) else None
    matrices = [matrix for each in adapters for matrix in each[:2]]
    return _adapted_linear(layers, is_ours, recipe, x, thin, *matrices)
