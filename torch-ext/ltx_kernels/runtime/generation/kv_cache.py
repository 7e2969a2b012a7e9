"""Moves a transformers KV cache into buffers with spare capacity. It stays an ordinary cache, of views."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ...patching.guards import are_alike
from ...patching.stock_code import is_foreign, qualified_name
from .coverage import require
from .weights import Weights

DYNAMIC = "transformers.cache_utils.DynamicCache"
FULL_LAYER = "transformers.cache_utils.DynamicLayer"
SLIDING_LAYER = "transformers.cache_utils.DynamicSlidingWindowLayer"


def check(cache: Any, weights: Weights, batch: int) -> None:
    require(qualified_name(type(cache)) == DYNAMIC, f"the cache is a {type(cache).__name__}")
    require(not cache.offloading, "the cache is offloaded")
    require(len(cache.layers) == len(weights.layers), "the cache has another number of layers")
    require(not any("update" in vars(each) for each in (cache, *cache.layers)), "the cache is wrapped")
    for cls in {type(each) for each in (cache, *cache.layers)}:
        require(not is_foreign(cls.update, "update", cls.__module__), "the cache's update has been replaced")
    length = cache.get_seq_length()
    for held, layer in zip(cache.layers, weights.layers):
        kind = qualified_name(type(held))
        require(kind in (FULL_LAYER, SLIDING_LAYER), f"the cache has a {type(held).__name__}")
        require(
            kind == FULL_LAYER or (held.sliding_window == layer.window and not held.record_past),
            "the cache's window is not the model's",
        )
        shape = (batch, len(layer.qkv[1][0]) // weights.head_dim, _kept(held, length), weights.head_dim)
        require(
            held.get_seq_length() == length
            and held.keys.shape == held.values.shape == shape
            and are_alike(weights.embedding, held.keys, held.values),
            "the cache's tensors do not fit the model",
        )


def _kept(layer: Any, length: int) -> int:
    return min(length, layer.sliding_window - 1) if layer.is_sliding else length


def tokens_held(cache: Any) -> int:
    """Fewer than the text has, if all layers slide."""
    return max(layer.keys.shape[2] for layer in cache.layers)


class KVCacheBinding:
    """A cache whose tokens lie in `buffers`, a `[2, B, kv_heads, capacity, head_dim]` tensor a layer."""

    def __init__(self, cache: Any, buffers: list[Tensor], capacity: int) -> None:
        """Makes the buffers if the list is empty: one by one, so that the cache never exists twice."""
        self.cache = cache
        self.end = tokens_held(cache)  # the slot of the next token
        self._buffers, self._capacity = buffers, capacity
        for index, layer in enumerate(cache.layers):
            batch, heads, held, size = layer.keys.shape
            if index == len(buffers):
                buffers.append(layer.keys.new_zeros((2, batch, heads, capacity, size)))
            else:  # saving a view saves its whole buffer, which must not show an earlier text
                buffers[index].zero_()
            keys, values = buffers[index].narrow(3, self.end - held, held).unbind()
            layer.keys, layer.values = keys.copy_(layer.keys), values.copy_(layer.values)
        self._views, self._shown = self._tensors(), self.end

    def _tensors(self) -> list[Tensor]:
        return [each for layer in self.cache.layers for each in (layer.keys, layer.values)]

    def is_full(self) -> bool:
        return self.end == self._capacity

    def is_disturbed(self) -> bool:
        """By whoever passed the cache in, with `crop` for example."""
        return list(map(id, self._tensors())) != list(map(id, self._views))

    def show_tokens(self) -> None:
        """Extends the cache's views to `end`."""
        added, self._shown = self.end - self._shown, self.end
        if not added:
            return
        for layer, buffer in zip(self.cache.layers, self._buffers):
            held = _kept(layer, self.end)
            layer.keys, layer.values = buffer.narrow(3, self.end - held, held).unbind()
            if layer.is_sliding:
                layer.cumulative_length += added
        self._views = self._tensors()
