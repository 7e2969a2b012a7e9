"""Records launches as a CUDA graph, without `torch.cuda.graph`'s collecting and emptying of caches."""

from __future__ import annotations

import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

# While PyTorch records, sampling or replaying on any other thread raises. So a call records only when no
# other thread is in `running`, and one that starts meanwhile waits here.
_GATE = threading.RLock()
_RUNNING: dict[object, int] = {}  # the thread of each running call


@contextlib.contextmanager
def running() -> Iterator[None]:
    call = object()
    try:
        with _GATE:
            _RUNNING[call] = threading.get_ident()
        yield
    finally:
        _RUNNING.pop(call, None)


def can_replay(device: torch.device) -> bool:
    """A dispatch mode, such as a FLOP counter, has to see every op."""
    return device.type == "cuda" and not torch._C._len_torch_dispatch_stack()


def current_stream(device: torch.device) -> int | None:
    return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    # PyTorch deals out a few streams in turn. Those of high priority are the least likely to be in use.
    return torch.cuda.Stream(device, priority=-1)


@functools.cache
def _early_stream(device: torch.device) -> torch.cuda.Stream:
    # Of ordinary priority, or a step would starve the few kernels that the host is waiting for.
    return torch.cuda.Stream(device)


class Graph:
    def __init__(self, launch: Callable[[], Tensor], device: torch.device, beside: Graph | None) -> None:
        """Records `launch` without running it. It shares the memory pool of `beside`."""
        self._graph = torch.cuda.CUDAGraph()
        pool: Any = None if beside is None else beside._graph.pool()
        stream, side = torch.cuda.current_stream(device), _side_stream(device)
        side.wait_stream(stream)
        with torch.cuda.device(device), torch.cuda.stream(side):
            try:
                self._graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                self._result = launch()
            finally:
                if torch.cuda.is_current_stream_capturing():
                    self._graph.capture_end()
        stream.wait_stream(side)

    def replay(self) -> Tensor:
        """The next replay overwrites the result."""
        self._graph.replay()
        return self._result


class EarlyReplay:
    """A replay after the work queued so far, which a wait for the current stream does not include."""

    def __init__(self, graph: Graph, device: torch.device) -> None:
        self._graph, self._stream, self._side = (
            graph,
            torch.cuda.current_stream(device),
            _early_stream(device),
        )
        self._result: Tensor | None = None

    def start(self) -> None:
        self._side.wait_stream(self._stream)
        with torch.cuda.stream(self._side):
            self._result = self._graph.replay()

    def join(self) -> Tensor | None:
        """Before anything that the graph touches is used, changed or freed."""
        self._stream.wait_stream(self._side)
        return self._result


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Collecting some dead model's graph would break the recording."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


class Recorder:
    """Its graphs share one memory pool, so a replay may overwrite the result of any other.

    PyTorch holds on to a dead pool until memory runs out: with a pool for each graph, memory would grow.
    """

    def __init__(self) -> None:
        self._anchors: dict[torch.device, Graph] = {}  # never replayed; each keeps a pool alive

    def record(self, launch: Callable[[], Tensor], device: torch.device) -> Graph | None:
        """None while another thread is in `running`."""
        with _GATE:
            if set(_RUNNING.copy().values()) - {threading.get_ident()}:
                return None
            # What PyTorch makes here in inference mode, it could not update outside it.
            with _collector_paused(), torch.inference_mode(False), torch.no_grad():
                if device not in self._anchors:
                    self._anchors[device] = Graph(lambda: torch.ones(1, device=device), device, None)
                return Graph(launch, device, self._anchors[device])
