"""Frozen layers with adapters that are being trained. A step waits for Python, so each pass is one op."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from ..dispatch.limits import MAX_PROJECTIONS
from . import checks
from .gemm import like_output, project, with_lora
from .registration import backward_op, inference_op
from .weights import like_packed, pack_lora


def _check_layers(weights: list[Tensor]) -> None:
    checks.require(0 < len(weights) <= MAX_PROJECTIONS, "weights", f"be 1 to {MAX_PROJECTIONS}")


def _like_forward(
    x: Tensor, given: Tensor | None, weights: list[Tensor], biases: list[Tensor], *adapters: Any
) -> list[Tensor]:
    packing: Any = (*adapters, [len(each) for each in weights], x.dtype)
    down, up = like_packed(*packing)
    projections = [*weights, down] if given is None else weights
    return [down, up, *[like_output(x, each) for each in projections]]


@inference_op(_like_forward)
def lora_linear(
    x: Tensor, given: Tensor | None, weights: list[Tensor], biases: list[Tensor], *adapters: Any
) -> list[Tensor]:
    """`pack_lora`'s matrices, each layer's output, and x's down-projections unless they are `given`.

    `adapters` are `pack_lora`'s first five. As in PEFT, a layer's output is rounded before it gains theirs.
    """
    _check_layers(weights)
    checks.require(len(biases) in (0, len(weights)), "biases", "be none, or as many as weights")
    down, up = pack_lora.reference(*adapters, [len(each) for each in weights], x.dtype)
    thin = project(x, [(down, None)], None, None)[0].to(x.dtype) if given is None else given
    own = project(x, list(itertools.zip_longest(weights, biases)), None, None)
    outputs = [each.to(x.dtype) for each in with_lora(own, x.dtype, thin, up)]
    return [down, up, *outputs, *([thin] if given is None else [])]


def as_rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _gradient_dtype(matrix: Tensor, grad: Tensor) -> torch.dtype:
    """An fp32 adapter's is never rounded to 16 bits, where fp16 would lose it."""
    return grad.dtype if matrix.dtype == grad.dtype else torch.float32


def _gradient(matrices: list[Tensor], left: Tensor, right: Tensor) -> Tensor:
    """`left^T right`."""
    if all(each.dtype == left.dtype for each in matrices):
        return left.t().mm(right)
    if left.is_cuda and not torch.is_grad_enabled():
        return torch.mm(left.t(), right, torch.float32)
    return left.t().float().mm(right.float())


def _like_backward(grads: list[Tensor], x: Any, thin: Tensor, down: Tensor, *others: Any) -> list[Tensor]:
    _, _, ups, downs, _, _, _, wanted = others
    first = grads[0]
    results = [
        *[first.new_empty((*first.shape[:-1], each.shape[-1])) for each in (down, thin)],
        *[each.new_empty(each.shape, dtype=_gradient_dtype(each, first)) for each in (*ups, *downs)],
    ]
    return list(itertools.compress(results, wanted))


@backward_op(_like_backward)
def lora_linear_backward(
    grads: list[Tensor], x: Tensor | None, thin: Tensor, down: Tensor, up: Tensor, weights: list[Tensor],
    ups: list[Tensor], downs: list[Tensor], scales: list[float], device_scales: list[Tensor],
    counts: list[int], wanted: list[int],
) -> list[Tensor]:  # fmt: skip
    """The gradients that are `wanted`, of x, `thin`, the ups and the downs, in this order.

    With no x, `thin` was given to the forward pass, and nothing goes back through the downs.
    The reference is also what runs on cuBLAS.
    """
    _check_layers(weights)
    checks.require(len(wanted) == 2 + 2 * len(ups), "wanted", "have one for each gradient")
    checks.require(x is not None or not any(wanted[2 + len(ups) :]), "x", "be given for the downs' gradients")
    shape, rank, rows = grads[0].shape[:-1], up.shape[1], [as_rows(each) for each in grads]
    parts = [grad.mm(own) for grad, own in zip(rows, up.split_with_sizes([len(each) for each in weights]))]
    grad_thin = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
    results = []
    if wanted[0]:
        # The adapters' term comes first, so that reading it hides under the large GEMM's arithmetic.
        grad_x = rows[0].mm(weights[0]) if x is None else grad_thin.mm(down).addmm_(rows[0], weights[0])
        for grad, weight in zip(rows[1:], weights[1:]):
            grad_x.addmm_(grad, weight)
        results.append(grad_x.view(*shape, -1))
    if wanted[1]:
        results.append(grad_thin.view(*shape, -1))

    spans, indices, thin = [], iter(range(len(ups))), as_rows(thin)
    for layer, count in enumerate(counts):
        end = layer * rank
        for index in itertools.islice(indices, count):
            spans.append(slice(end, end + len(downs[index])))
            end = spans[-1].stop
            if wanted[2 + index]:
                of_up = _gradient([ups[index]], rows[layer], thin[:, spans[-1]])
                of_up = of_up * device_scales[index] if device_scales else of_up
                results.append(of_up if scales[index] == 1 else of_up * scales[index])
    if x is not None and any(wanted[2 + len(ups) :]):
        packed = _gradient(downs, grad_thin, as_rows(x))  # one GEMM, which reads x once
        for matrix, span in itertools.compress(zip(downs, spans), wanted[2 + len(ups) :]):
            results.append(packed[span].to(_gradient_dtype(matrix, grad_thin), copy=len(downs) > 1))
    return results
