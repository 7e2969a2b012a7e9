"""A GEMM quantises its weight itself. In a step that is being recorded, several share a launch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..dispatch.limits import MAX_STACKED_MATRICES, VECTOR_BYTES
from ..ops.quantized import Format

WINDOW = MAX_STACKED_MATRICES  # layers; an LTX-Video block has as many


class Weight(NamedTuple):
    """Without scales it is the layer's own."""

    values: Tensor
    scales: Tensor | None = None
    norms: Tensor | None = None


_SOURCE: ContextVar[Callable[[nn.Linear], Weight] | None] = ContextVar("quantized_weights", default=None)


def quantized_weight(layer: Any, weight: Tensor) -> Weight:
    source = None if torch.compiler.is_compiling() else _SOURCE.get()
    return Weight(weight) if source is None else source(layer)


@contextlib.contextmanager
def _weights_from(source: Callable[[nn.Linear], Weight]) -> Iterator[None]:
    token = _SOURCE.set(source)
    try:
        yield
    finally:
        _SOURCE.reset(token)


def noting(order: list[int]) -> contextlib.AbstractContextManager[None]:
    """Lists the `id` of each layer that runs in 8 bits."""

    def note(layer: nn.Linear) -> Weight:
        order.append(id(layer))
        return Weight(layer.weight)

    return _weights_from(note)


def looking_ahead(format: Format, layers: list[nn.Linear]) -> contextlib.AbstractContextManager[None]:
    """For a step that takes these layers in this order, and runs no code that could change a weight."""
    waiting = [
        each for each in layers if each.weight.is_contiguous() and each.weight.data_ptr() % VECTOR_BYTES == 0
    ]
    ready: dict[nn.Linear, Weight] = {}

    def take(layer: nn.Linear) -> Weight:
        if not waiting or waiting[0] is not layer:
            return Weight(layer.weight)
        if layer not in ready:
            k = layer.weight.shape[1]
            group = [each for each in waiting[:WINDOW] if each.weight.shape[1] == k and each not in ready]
            weights = [each.weight for each in group]
            stacks = (each for each in format.quantize_stack(weights) if len(each))  # INT8 has no norms
            parts = (each.split(list(map(len, weights))) for each in stacks)
            ready.update(zip(group, map(Weight, *parts)))
        return ready.pop(waiting.pop(0))

    return _weights_from(take)
