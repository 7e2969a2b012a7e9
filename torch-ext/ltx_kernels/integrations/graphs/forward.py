"""Replays a model's blocks, once two calls in a row have had the same shapes and settings."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ...ops import paths
from .. import fp8_lookahead
from ..forwards import Patch
from ..plain import are_beside, bare_patch, has_hooks, is_autocast, is_idle_dropout, is_stock_sdpa, runs_stock
from . import recording
from .shelf import Shelf
from .watch import Fingerprint

MAX_PATIENCE = 64  # calls between attempts to record


def _is_plain(module: nn.Module) -> bool:
    """Whether it launches the same kernels at every call."""
    if type(module) is nn.ModuleList:
        return not has_hooks(module)
    if type(module) is nn.Dropout:
        return is_idle_dropout(module)
    patch = bare_patch(module, Patch)
    return runs_stock(module) if patch is None else patch.is_replayable()


def _one_of_each_class(modules: list[nn.Module]) -> list[nn.Module]:
    return list({type(each): each for each in modules}.values())


def _unexpanded(tensor: Tensor) -> Tensor:
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


class _Recorded:
    """It quantises the weights at every replay, so it may be kept for as long as they stay where they are."""

    def __init__(self, graph: recording.Graph[Any], inputs: list[Tensor | None], modules: list[nn.Module]):
        self._graph, self._inputs, self._fingerprint = graph, inputs, Fingerprint(modules)
        self.storages = [weakref.ref(each.untyped_storage()) for each in modules[0].parameters()]
        self._addresses = self._current_addresses()

    def _current_addresses(self) -> list[int | None]:
        return [None if (storage := each()) is None else storage.data_ptr() for each in self.storages]

    def replay(self, blocks: nn.Module, arguments: Sequence[Any]) -> Any:
        """None if the blocks have changed. Seeing that takes long, so the harmless replay comes first."""
        if self._current_addresses() != self._addresses:
            return None
        for own, given in zip(self._inputs, arguments):
            if own is not None:
                own.copy_(_unexpanded(given))
        result = self._graph.replay()
        modules = self._fingerprint.unchanged_modules()
        # Code that a library's files hold is the same for all modules of a class.
        is_current = modules and modules[0] is blocks and all(map(_is_plain, _one_of_each_class(modules)))
        return result if is_current else None


@dataclass
class _Series:
    """Calls in a row with one key."""

    key: object
    calls: int = 0
    next_attempt: int = 2
    fp8_layers: list[int] = field(default_factory=list)  # by id, in the order of the latest plain run
    recorded: _Recorded | None = None

    def run(self, blocks: nn.Module, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        self.calls += 1
        if self.recorded is not None and (result := self.recorded.replay(blocks, arguments)) is not None:
            return result
        self.recorded = None
        # Ever more rarely, or a model that cannot be recorded, or keeps changing, would be slowed.
        if self.calls >= self.next_attempt:
            self.next_attempt = self.calls + min(self.calls, MAX_PATIENCE)
            modules = list(blocks.modules())
            if all(map(_is_plain, modules)) and are_beside(arguments[0], *blocks.parameters()):
                try:
                    return self._record(modules, function, arguments)
                except torch.OutOfMemoryError:  # the call may still work without a graph
                    pass
        self.fp8_layers.clear()
        with fp8_lookahead.noting(self.fp8_layers):
            return function(*arguments)

    def _record(self, modules: list[Any], function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        with torch.inference_mode(False), torch.no_grad():  # or only inference mode could fill them
            inputs = [None if each is None else _unexpanded(each).clone() for each in arguments]
            views = [None if own is None else own.expand_as(given) for own, given in zip(inputs, arguments)]
        by_id = {id(each): each for each in modules if type(each) is nn.Linear}

        def launch() -> Any:
            with fp8_lookahead.looking_ahead([by_id[each] for each in self.fp8_layers if each in by_id]):
                return function(*views)

        result, graph = recording.record(launch, arguments[0].device)
        self.recorded = None if graph is None else _Recorded(graph, inputs, modules)
        return result


class Replays:
    """It holds no module and no weight."""

    def __init__(self) -> None:
        self._shelf: Shelf[_Series] = Shelf()

    def run(
        self,
        blocks: nn.Module,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        finish: Callable[[Any], Tensor],
    ) -> Tensor:
        """`finish(function(*arguments))`. The function calls only `blocks`, and its result is only lent."""
        x = arguments[0]
        if not _can_replay(x, arguments):
            return finish(function(*arguments))
        layouts = [None if each is None else (each.shape, each.stride(), each.dtype) for each in arguments]
        key = layouts, x.device, recording.current_stream(x.device), paths.setting()
        series = self._shelf.take()
        if series is None or series.key != key:
            series = _Series(key)
        result = finish(series.run(blocks, function, arguments))
        self._shelf.put(
            series, [] if series.recorded is None else [each() for each in series.recorded.storages]
        )
        return result


def _can_replay(x: Tensor, arguments: Sequence[Any]) -> bool:
    return (
        not torch.is_grad_enabled()
        and recording.can_replay(x.device)
        and not is_autocast(x)
        and is_stock_sdpa()
        and all(each is None or (type(each) is Tensor and each.device == x.device) for each in arguments)
    )
