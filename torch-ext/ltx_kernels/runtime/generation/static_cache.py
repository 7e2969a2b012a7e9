"""A generation config asks for a static KV cache so that steps can be compiled. Ours need no compiling."""

from __future__ import annotations

import copy
from typing import Any

from .coverage import CACHE_NAMES, check_batch, require
from .weights import Weights


class DeferredStaticCache:
    """Gives the call a dynamic cache, whose buffers and graph can be kept and whose prefill needs no mask."""

    def __init__(
        self, model: Any, config: Any, arguments: dict[str, Any], mode: Any, batch: int, *others: Any
    ):
        """It takes the arguments of `_prepare_cache_for_generation`. If it raises, they are as they were."""
        check_batch(batch * config.num_return_sequences)
        layers, is_returned = Weights(model).layers, config.return_dict_in_generate
        # Those keep one token more than a dynamic cache does.
        require(
            not (is_returned and any(each.window for each in layers)), "a static sliding cache is returned"
        )
        static_arguments, dynamic_arguments = dict(arguments), dict(arguments)
        dynamic_config = copy.copy(config)
        dynamic_config.cache_implementation = None
        model._prepare_cache_for_generation(dynamic_config, dynamic_arguments, mode, batch, *others)
        self._name = next(name for name in CACHE_NAMES if dynamic_arguments.get(name) is not None)
        self._dynamic = dynamic_arguments[self._name]
        # With any other window, or one of a single token, the two kinds of cache drop different keys.
        for held, layer in zip(self._dynamic.layers, layers):
            is_alike = not held.is_sliding or held.sliding_window == layer.window > 1
            require(is_alike, "the cache's window is not the model's")
        if is_returned:
            model._prepare_cache_for_generation(config, static_arguments, mode, batch, *others)
        self._static: Any = static_arguments.get(self._name)
        arguments.update(dynamic_arguments)

    def hand_back(self, output: Any) -> Any:
        """With the static cache that was asked for. It is filled a layer at a time, to save memory."""
        if output[self._name] is self._dynamic:
            for index, layer in enumerate(self._dynamic.layers):
                self._static.update(layer.keys, layer.values, index)
                layer.keys = layer.values = None
            output[self._name] = self._static
        return output
