"""Replays a model's forward, from the second call in a row that has the same shapes and settings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...ops import paths
from .. import fp8_weights
from ..forwards import Patch
from ..plain import are_beside, bare_patch, has_hooks, is_autocast, is_idle_dropout, runs_stock
from . import recording
from .shelf import Shelf
from .watch import Watch

# Their modules launch the same kernels at every call. Adapters and quantised layers come from elsewhere.
PLAIN_SOURCES = ("torch.nn.modules.", "diffusers.models.")
MAX_PATIENCE = 64  # calls between attempts to record
HANDOVER_CALLS = 4  # the GPU then has enough replays queued to hide a recording


def _is_constant(value: object) -> bool:
    return (
        all(map(_is_constant, value))
        if type(value) is tuple
        else value is None or type(value) in (bool, int, float)
    )


def _is_plain(module: nn.Module) -> bool:
    if type(module) is nn.ModuleList:
        return not has_hooks(module)
    if type(module) is nn.Dropout:
        return is_idle_dropout(module)
    patch = bare_patch(module, Patch)
    if patch is not None:
        return patch.module is module and patch.is_replayable()
    return type(module).__module__.startswith(PLAIN_SOURCES) and runs_stock(module)


@dataclass
class _InLoop:
    calls: int = 0
    graph: recording.Graph | None = None


class _Recorded:
    """Its own graph quantises the weights at every replay, so it may be kept for as long as they stay.

    In a denoising loop it hands over to a second graph, which reads the loop's FP8 weights.
    """

    def __init__(
        self,
        recorder: recording.Recorder,
        modules: list[nn.Module],
        tensors: list[Tensor],
        forward: Callable[..., Tensor],
        arguments: Sequence[Any],
    ) -> None:
        with torch.inference_mode(False), torch.no_grad():  # or only inference mode could fill them
            self._inputs = [each.clone() if isinstance(each, Tensor) else each for each in arguments]
        self._recorder, self._forward, self._layers = recorder, forward, list[nn.Linear]()
        self.graph = self._record(self._own_weight)
        self.tensors = tensors
        helpers = [vars(module).get(name) for module in modules for name in ("forward", "processor")]
        self.watch = Watch(modules, tensors, others=[each for each in helpers if hasattr(each, "__dict__")])

    def replay(self, arguments: Sequence[Any]) -> Tensor:
        for own, given in zip(self._inputs, arguments):
            if isinstance(own, Tensor):
                own.copy_(given)
        store = fp8_weights.running_loop()
        in_loop = _InLoop() if store is None else store.attached.setdefault(self, _InLoop())
        graph = in_loop.graph or self.graph
        assert graph is not None
        result = graph.replay().clone()
        in_loop.calls += 1
        if store is not None and in_loop.calls == HANDOVER_CALLS:
            weights = {layer: store.get(layer) for layer in self._layers}
            in_loop.graph = self._record(weights.__getitem__)
        return result

    def _own_weight(self, layer: nn.Linear) -> fp8_weights.Weight:
        self._layers.append(layer)
        return fp8_weights.Weight(layer.weight)

    def _record(self, weight_of: Callable[[nn.Linear], fp8_weights.Weight]) -> recording.Graph | None:
        try:
            with fp8_weights.recording_with(weight_of):
                return self._recorder.record(lambda: self._forward(*self._inputs), self._inputs[0].device)
        except RuntimeError:  # no memory for the graph's pool, say; the call may still work without
            return None


def _record(
    recorder: recording.Recorder, model: nn.Module, forward: Callable[..., Tensor], arguments: Sequence[Any]
) -> _Recorded | None:
    modules = list(model.modules())
    members = (
        each for module in modules for each in (*module._parameters.values(), *module._buffers.values())
    )
    tensors = [each for each in members if each is not None]
    if not all(map(_is_plain, modules[1:])) or not are_beside(arguments[0], *tensors):
        return None
    recorded = _Recorded(recorder, modules, tensors, forward, arguments)
    return None if recorded.graph is None else recorded


@dataclass
class _Series:
    """Calls in a row with one key."""

    key: object
    calls: int = 0
    next_attempt: int = 2
    recorded: _Recorded | None = None


class Replays:
    def __init__(self) -> None:
        self._shelf: Shelf[_Series] = Shelf()

    def run(self, model: nn.Module, forward: Callable[..., Tensor], arguments: Sequence[Any]) -> Tensor:
        """`forward(*arguments)`, the first of which is a tensor."""
        x = arguments[0]
        if not _can_replay(x, arguments):
            return forward(*arguments)
        shapes = [(each.shape, each.dtype) if isinstance(each, Tensor) else each for each in arguments]
        key = shapes, x.device, recording.current_stream(x.device), paths.setting()
        recorder, series = self._shelf.take()
        if series is None or series.key != key:
            series = _Series(key)
        series.calls += 1
        if series.recorded is not None and series.recorded.watch.sees_change():
            series.recorded = None

        with recording.running():
            # Ever more rarely, or a model that cannot be recorded, or keeps changing, would be slowed.
            if series.recorded is None and series.calls >= series.next_attempt:
                series.next_attempt = series.calls + min(series.calls, MAX_PATIENCE)
                series.recorded = _record(recorder, model, forward, arguments)
            result = forward(*arguments) if series.recorded is None else series.recorded.replay(arguments)
        self._shelf.put(recorder, series, [] if series.recorded is None else series.recorded.tensors)
        return result

    def clear(self) -> None:
        self._shelf.clear()


def _can_replay(x: Tensor, arguments: Sequence[Any]) -> bool:
    return (
        not torch.is_grad_enabled()
        and recording.can_replay(x.device)
        and not (is_autocast(x) or torch.cuda.is_current_stream_capturing())
        and all(
            type(each) is Tensor and each.device == x.device
            if isinstance(each, Tensor)
            else _is_constant(each)
            for each in arguments
        )
    )
