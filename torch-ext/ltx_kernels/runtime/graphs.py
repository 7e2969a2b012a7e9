"""Records a run of our own kernels as a CUDA graph.

No stream is captured: that would make a synchronisation or a random number on any other thread an error.
The extension adds a node for each launch instead, so a graph cannot hold PyTorch's kernels.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .._ops import ops
from .arena import Arena, Rehearsal

Result = TypeVar("Result")

_CUDA = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)


def can_replay(device: torch.device) -> bool:
    """A dispatch mode, such as a FLOP counter, has to see every op, and so has a user's own graph."""
    return (
        device.type == "cuda"
        and not torch._C._len_torch_dispatch_stack()
        and not torch.cuda.is_current_stream_capturing()
    )


def current_stream(device: torch.device) -> int | None:
    return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None


class _Recorder(TorchDispatchMode):
    """Gives our ops their memory, and notices any op that launches something else."""

    def __init__(self, memory: Arena | Rehearsal) -> None:
        super().__init__()
        self.memory, self.is_complete = memory, True
        self.interrupt: BaseException | None = None

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        # `with self` would also set flags that all threads share.
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            return function(*args)
        finally:
            torch._C._pop_torch_dispatch_stack(None)
            if self.interrupt is not None:
                raise self.interrupt

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == ops.name:
            return self.run(op.redispatch, _CUDA, *args)
        try:
            if op is torch.ops.aten.empty_strided.default:
                return self.memory.lend(args[0], args[1], kwargs["dtype"], kwargs["device"])
            result = op(*args, **(kwargs or {}))
        except KeyboardInterrupt as interrupt:  # the stable ABI would report it as a failed allocation
            self.interrupt = interrupt
            raise
        self.is_complete = self.is_complete and _is_view(op, args, result)
        return result


def _is_view(op: Any, args: Any, result: object) -> bool:
    """`reshape` and `to` count as views, and may copy."""
    return op.is_view and all(
        each.untyped_storage() is args[0].untyped_storage() for each in tree_leaves(result)
    )


class Graph(Generic[Result]):
    def __init__(self, handle: int, beside: Tensor, buffers: list[Tensor], result: Result) -> None:
        self._handle, self._beside, self._buffers, self._result = handle, beside, buffers, result
        weakref.finalize(self, ops.destroy_graph.default, handle).atexit = False

    def replay(self) -> Result:
        """On the current stream. The next replay overwrites the result."""
        ops.replay_graph.default(self._beside, self._handle)
        return self._result


def _record(
    launch: Callable[[], Result], device: torch.device, rehearses: bool
) -> tuple[Result, Graph[Result] | None]:
    rehearsal = Rehearsal()
    if rehearses:
        recorder = _Recorder(rehearsal)
        result = recorder.run(launch)
        if not recorder.is_complete:
            return result, None
        del result
    arena = Arena(rehearsal.layout())
    recorder, beside = _Recorder(arena), torch.empty(0, device=device)
    try:
        ops.begin_recording.default(beside)
        result = recorder.run(launch)
    except BaseException:
        if handle := ops.end_recording.default(beside):
            ops.destroy_graph.default(handle)
        raise
    handle = ops.end_recording.default(beside)
    graph = Graph(handle, beside, arena.buffers, result) if handle else None
    return result, graph if recorder.is_complete else None


def record(
    launch: Callable[[], Result], device: torch.device, rehearses: bool = False
) -> tuple[Result, Graph[Result] | None]:
    """Runs `launch`, which must bear being run again. The graph does the same, if one can be had.

    A rehearsal costs one more run. The graph then needs little more memory than its tensors hold at one time.
    """
    try:
        # What is made in inference mode, a later call outside it could not use.
        with torch.inference_mode(False), torch.no_grad():
            return _record(launch, device, rehearses)
    except torch.OutOfMemoryError:
        pass  # the error holds the recording's memory until this block ends
    return launch(), None


@functools.cache
def _early_stream(device: torch.device) -> torch.cuda.Stream:
    # Of ordinary priority, or a step would starve the few kernels that the host is waiting for.
    return torch.cuda.Stream(device)


class EarlyReplay:
    """A replay after the work queued so far, which a wait for the current stream does not include."""

    def __init__(self, graph: Graph[Tensor], device: torch.device) -> None:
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
