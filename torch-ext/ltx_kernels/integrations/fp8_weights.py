"""Weights in FP8: made for each call, or kept while a pipeline denoises.

`fuse_lora` changes a weight with no trace, so nothing may be kept from one pipeline call to the next.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..ops.fp8 import quantize


class Weight(NamedTuple):
    """Without scales it is the layer's own, which the product quantises for itself."""

    values: Tensor
    scales: Tensor | None = None
    norms: Tensor | None = None


class Store:
    def __init__(self, pipe: Any) -> None:
        models = [each for each in vars(pipe).values() if isinstance(each, nn.Module)]
        # A weight that is elsewhere when it is used is being offloaded: a copy would defeat that.
        self.homes = {
            layer: layer.weight.device
            for model in models
            for layer in model.modules()
            if type(layer) is nn.Linear
        }
        self.weights: dict[nn.Linear, Weight] = {}
        self.attached: dict[object, Any] = {}  # what reads the weights, and so must go with them

    def get(self, layer: nn.Linear) -> Weight:
        if layer not in self.weights:
            if self.homes.get(layer) != layer.weight.device:
                return Weight(layer.weight)
            self.weights[layer] = Weight(*quantize(layer.weight))
        return self.weights[layer]


_STORE: ContextVar[Store | None] = ContextVar("fp8_weights", default=None)


_RECORDING: ContextVar[Callable[[nn.Linear], Weight] | None] = ContextVar("fp8_recording", default=None)


def running_loop() -> Store | None:
    return _STORE.get()


@contextlib.contextmanager
def recording_with(weight_of: Callable[[nn.Linear], Weight]) -> Iterator[None]:
    """For recording a graph of our own, whose owner knows how long it lives."""
    token = _RECORDING.set(weight_of)
    try:
        yield
    finally:
        _RECORDING.reset(token)


def fp8_weight(layer: nn.Linear) -> Weight:
    # A user's graph outlives the call that records it, so it has to make its own.
    if torch.compiler.is_compiling():
        return Weight(layer.weight)
    store, weight_of = _STORE.get(), _RECORDING.get()
    if weight_of is not None:
        return weight_of(layer)
    if store is None or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        return Weight(layer.weight)
    return store.get(layer)


class _KeepingBar:
    def __init__(self, bar: Any, pipe: Any) -> None:
        self._bar, self._pipe = bar, pipe

    def __getattr__(self, name: str) -> Any:
        return getattr(self._bar, name)

    def __enter__(self) -> Any:
        store = Store(self._pipe)
        entered = self._bar.__enter__()
        self._token = _STORE.set(store)
        return entered

    def __exit__(self, *exception: object) -> Any:
        _STORE.reset(self._token)
        return self._bar.__exit__(*exception)


class _ProgressBar:
    """Stands for a diffusers pipeline's `progress_bar`, whose `with` block is the denoising loop.

    An instance cannot have a `__call__` of its own; and this way the weights are gone before the VAE runs.
    """

    def __init__(self, pipe: Any) -> None:
        self.pipe = pipe
        self.replaced = vars(pipe).get("progress_bar")

    def __call__(self, iterable: Any = None, *args: Any, **kwargs: Any) -> Any:
        make = self.replaced or type(self.pipe).progress_bar.__get__(self.pipe)
        if iterable is not None:
            return make(iterable, *args, **kwargs)
        return _KeepingBar(make(None, *args, **kwargs) if args else make(**kwargs), self.pipe)

    def __deepcopy__(self, memo: dict[int, Any]) -> _ProgressBar:
        twin = memo[id(self)] = object.__new__(_ProgressBar)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.pipe, "progress_bar")


def keep_while_denoising(target: Any) -> None:
    stop_keeping(target)
    if callable(getattr(type(target), "progress_bar", None)):
        target.progress_bar = _ProgressBar(target)


def stop_keeping(target: Any) -> None:
    ours = getattr(target, "__dict__", {}).get("progress_bar")
    if isinstance(ours, _ProgressBar):
        del target.progress_bar
        if ours.replaced is not None:
            target.progress_bar = ours.replaced
