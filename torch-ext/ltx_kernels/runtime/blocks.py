"""Runs a model's blocks in turn. Where that waits for Python, it replays them as a CUDA graph."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..dispatch import paths, rules
from ..fused import Activation, call, quantized_weights, value
from ..patching import linears
from ..patching.guards import (
    are_plain,
    bare_mark,
    has_hooks,
    is_autocast,
    is_idle_dropout,
    is_stock_sdpa,
    runs_stock,
)
from ..patching.marks import mark_of
from . import graphs
from .graph_cache import GraphCache
from .graph_guard import WeakGraphGuard

MAX_PATIENCE = 64  # calls between attempts to record


def run_blocks(model: nn.Module, blocks: Any, x: Any, inputs: dict[str, Any]) -> Activation:
    """Each block is called with x as `hidden_states`, and with `inputs`."""
    if not torch.compiler.is_compiling():
        mark = mark_of(model)
        format = mark.precision.gemm
        if not torch.is_grad_enabled() and rules.waits_for_python(
            x, format is not None, lambda: _has_wrapped_layers(blocks[0])
        ):
            return _run_short_step(mark.kept(model, GraphCache), _Step(blocks, x, inputs, format))
        mark.release(model)
    for block in blocks:
        x = call(block, hidden_states=x, **inputs)
    return x


def _launch(blocks: Any, x: Any, inputs: dict[str, Any]) -> Tensor:
    with rules.short_step():
        for block in blocks:
            x = call(block, hidden_states=x, **inputs)
        return value(x)


def _run_short_step(cache: GraphCache[_Series], step: _Step) -> Tensor:
    """A graph is recorded once two calls in a row have had the same shapes and settings."""
    if not step.can_replay():
        return _launch(step.blocks, step.x, step.inputs)
    key, series = step.key(), cache.take()
    if series is None or series.key != key:
        series = _Series(key)
    result = series.run(step)
    cache.put(series, [] if series.recorded is None else [each() for each in series.recorded.storages])
    return result


class _Step:
    """One call."""

    def __init__(self, blocks: nn.Module, x: Tensor, inputs: dict[str, Any], format: Any) -> None:
        self.blocks, self.x, self.inputs, self.format = blocks, x, inputs, format
        self.tensors, self._structure = tree_flatten((x, inputs))

    def can_replay(self) -> bool:
        device = self.x.device
        are_here = all(
            each is None or (type(each) is Tensor and each.device == device) for each in self.tensors
        )
        return are_here and graphs.can_replay(device) and not is_autocast(self.x) and is_stock_sdpa()

    def key(self) -> object:
        layouts = [None if each is None else (each.shape, each.stride(), each.dtype) for each in self.tensors]
        return layouts, self._structure, self.x.device, graphs.current_stream(self.x.device), paths.setting()

    def launch(self, tensors: list[Any]) -> Tensor:
        return _launch(self.blocks, *tree_unflatten(tensors, self._structure))


def _modules(root: nn.Module) -> Iterator[nn.Module]:
    """Without what lies inside a wrapped linear layer, which is read as a whole."""
    yield root
    if not linears.is_wrapped(root):
        for child in root.children():
            yield from _modules(child)


def _reading(layer: nn.Module) -> list[object] | None:
    """All of a wrapped linear layer that a launch holds. None if it has to be called."""
    try:
        found = linears.read(layer)
    except linears.Unreadable:
        return None
    parts = [found.weight, found.bias, found.dtype, found.scales, *chain.from_iterable(found.adapters or ())]
    return [
        (each.data_ptr(), each.shape, each.stride(), each.dtype) if isinstance(each, Tensor) else each
        for each in parts
    ]


def _has_wrapped_layers(block: nn.Module) -> bool:
    """The first stands for all: the GPU is idle while this runs."""
    first = next(filter(linears.is_wrapped, _modules(block)), None)
    return first is not None and _reading(first) is not None


def _is_plain(module: nn.Module) -> bool:
    """Whether it launches the same kernels at every call."""
    if type(module) is nn.ModuleList:
        return not has_hooks(module)
    if type(module) is nn.Dropout:
        return is_idle_dropout(module)
    if linears.is_wrapped(module):
        return _reading(module) is not None
    mark = bare_mark(module)
    if mark is None:
        return runs_stock(module)
    return mark.patch.is_replayable is None or mark.patch.is_replayable(module)


def _one_of_each_class(modules: list[nn.Module]) -> list[nn.Module]:
    return list({type(each): each for each in modules}.values())


def _are_on(device: torch.device, blocks: nn.Module) -> bool:
    return all(are_plain(each) and each.device == device for each in blocks.parameters())


def _unexpanded(tensor: Tensor) -> Tensor:
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


class _Recorded:
    """It quantises the weights at every replay, so it may be kept for as long as they stay where they are."""

    def __init__(self, graph: graphs.Graph[Any], inputs: list[Tensor | None], modules: list[nn.Module]):
        self._graph, self._inputs, self._guard = graph, inputs, WeakGraphGuard(modules)
        self._wrapped = [index for index, each in enumerate(modules) if linears.is_wrapped(each)]
        self._readings = [_reading(modules[index]) for index in self._wrapped]
        # PEFT replaces a scale that is a tensor, and a stale replay still reads the old one.
        self._scales = [
            each.scale for index in self._wrapped for each in linears.read(modules[index]).adapters or ()
        ]
        self.storages = [weakref.ref(each.untyped_storage()) for each in modules[0].parameters()]
        self._addresses = self._current_addresses()

    def _current_addresses(self) -> list[int | None]:
        return [None if (storage := each()) is None else storage.data_ptr() for each in self.storages]

    def replay(self, step: _Step) -> Tensor | None:
        """None if the blocks have changed. Seeing that takes long, so the harmless replay comes first."""
        if self._current_addresses() != self._addresses:
            return None
        for own, given in zip(self._inputs, step.tensors):
            if own is not None:
                own.copy_(_unexpanded(given))
        result = self._graph.replay().clone()
        modules = self._guard.unchanged_modules()
        # Code that a library's files hold is the same for all modules of a class.
        is_current = (
            modules
            and modules[0] is step.blocks
            and all(map(_is_plain, _one_of_each_class(modules)))
            and [_reading(modules[index]) for index in self._wrapped] == self._readings
        )
        return result if is_current else None


@dataclass
class _Series:
    """Calls in a row with one key."""

    key: object
    calls: int = 0
    next_attempt: int = 2
    quantized_layers: list[int] = field(default_factory=list)  # by id, in the order of the latest plain run
    recorded: _Recorded | None = None

    def run(self, step: _Step) -> Tensor:
        self.calls += 1
        if self.recorded is not None and (result := self.recorded.replay(step)) is not None:
            return result
        self.recorded = None
        # Ever more rarely, or a model that cannot be recorded, or keeps changing, would be slowed.
        if self.calls >= self.next_attempt:
            self.next_attempt = self.calls + min(self.calls, MAX_PATIENCE)
            modules = list(_modules(step.blocks))
            if all(map(_is_plain, modules)) and _are_on(step.x.device, step.blocks):
                try:
                    return self._record(step, modules)
                except torch.OutOfMemoryError:  # the call may still work without a graph
                    pass
        self.quantized_layers.clear()
        with quantized_weights.noting(self.quantized_layers):
            return step.launch(step.tensors)

    def _record(self, step: _Step, modules: list[Any]) -> Tensor:
        with torch.inference_mode(False), torch.no_grad():  # or only inference mode could fill them
            inputs = [None if each is None else _unexpanded(each).clone() for each in step.tensors]
            views = [
                None if own is None else own.expand_as(given) for own, given in zip(inputs, step.tensors)
            ]
        by_id = {id(each): each for each in step.blocks.modules() if type(each) is nn.Linear}

        def launch() -> Tensor:
            with quantized_weights.looking_ahead(
                step.format, [by_id[each] for each in self.quantized_layers if each in by_id]
            ):
                return step.launch(views)

        result, graph = graphs.record(launch, step.x.device, rehearses=True)
        self.recorded = None if graph is None else _Recorded(graph, inputs, modules)
        return result.clone()
