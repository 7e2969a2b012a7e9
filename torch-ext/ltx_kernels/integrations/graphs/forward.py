"""Replays a model's forward, from the second call in a row that has the same shapes and settings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import fp8_weights
from ..forwards import Patch
from ..plain import are_beside, bare_patch, has_hooks, is_autocast, is_idle_dropout, runs_stock
from . import recording
from .shelf import Shelf
from .watch import Watch

# Their modules launch the same kernels at every call. Adapters and quantised layers come from elsewhere.
PLAIN_SOURCES = ("torch.nn.modules.", "diffusers.models.")
MAX_PATIENCE = 64  # calls between attempts to record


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


class _Recorded(NamedTuple):
    graph: recording.Graph
    inputs: list[Any]
    tensors: list[Tensor]  # all that it reads of the model
    watch: Watch

    def replay(self, arguments: Sequence[Any]) -> Tensor:
        for own, given in zip(self.inputs, arguments):
            if isinstance(own, Tensor):
                own.copy_(given)
        return self.graph.replay().clone()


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
    try:
        with torch.inference_mode(False), torch.no_grad(), fp8_weights.lending():
            inputs = [each.clone() if isinstance(each, Tensor) else each for each in arguments]
            graph = recorder.record(lambda: forward(*inputs), inputs[0].device)
    except RuntimeError:  # no memory for the graph's pool, say; the ordinary call may still work
        return None
    helpers = [vars(module).get(name) for module in modules for name in ("forward", "processor")]
    watch = Watch(modules, tensors, others=[each for each in helpers if hasattr(each, "__dict__")])
    return None if graph is None else _Recorded(graph, inputs, tensors, watch)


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
        loop = fp8_weights.loop_tokens()
        key = shapes, x.device, recording.current_stream(x.device), list(map(id, loop))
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
        self._shelf.put(recorder, series, loop + ([] if series.recorded is None else series.recorded.tensors))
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
