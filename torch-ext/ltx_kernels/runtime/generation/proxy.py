"""What transformers' `generate` gets as `self`. Sampling, stopping, streaming and outputs stay its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...patching.report import Generation
from ..graph_cache import GraphCache
from . import static_cache
from .coverage import CACHE_NAMES, NotCovered, check_step_arguments
from .decoder import Decoder
from .step import Step


class _Criteria:
    """Stopping criteria that pass on each text which may go on, once they have judged it."""

    def __init__(self, criteria: Any, then: Callable[[Tensor], None]) -> None:
        self._criteria, self._then, self._max_length = criteria, then, criteria.max_length

    def __getattr__(self, name: str) -> Any:
        return getattr(self._criteria, name)

    def __iter__(self) -> Any:
        return iter(self._criteria)

    def __call__(self, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        verdicts = self._criteria(input_ids, *args, **kwargs)
        if input_ids.shape[1] != self._max_length:
            self._then(input_ids)
        return verdicts


def _runs_users_code(arguments: dict[str, Any]) -> bool:
    """Between two steps, where it could change the model."""
    return arguments.get("streamer") is not None or not all(
        type(each).__module__.startswith("transformers.generation.")
        and type(each).__call__.__module__.startswith("transformers.generation.")
        and not any(map(callable, vars(each).values()))
        for name in ("logits_processor", "stopping_criteria")
        for each in (arguments[name], *arguments[name])
    )


class ModelProxy:
    """The model, but for the decoding steps of one call.

    Any method that is not defined here is bound to the model itself, so only the bodies of `generate` and
    `_sample` ever see this object, and other threads never do.
    """

    def __init__(
        self, model: Any, graph_cache: GraphCache[Step], outcome: Generation, is_cache_given: bool
    ) -> None:
        self._model, self._graph_cache, self._outcome = model, graph_cache, outcome
        self._is_cache_given, self._may_change = is_cache_given, True
        self._decoder: Decoder | None = None
        self._static_cache: static_cache.DeferredStaticCache | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def _prepare_cache_for_generation(self, config: Any, arguments: dict[str, Any], *others: Any) -> None:
        if config.cache_implementation == "static" and config.use_cache and not self._is_cache_given:
            try:
                self._static_cache = static_cache.DeferredStaticCache(self._model, config, arguments, *others)
                return
            except NotCovered as reason:
                self._outcome.reason = str(reason)
        self._model._prepare_cache_for_generation(config, arguments, *others)

    def _sample(self, input_ids: Tensor, **arguments: Any) -> Any:
        self._may_change = _runs_users_code(arguments)
        # The next step starts before the host waits for the verdict, unless a streamer could then change
        # the weights under it.
        if arguments.get("streamer") is None and not arguments.get("synced_gpus"):
            arguments["stopping_criteria"] = _Criteria(arguments["stopping_criteria"], self._start_early)
        try:
            result = type(self._model)._sample(self, input_ids, **arguments)
            is_cache_returned = not isinstance(result, Tensor)
            self._stop_decoding(keep_step=not (self._is_cache_given or is_cache_returned))
            static = self._static_cache
            return static.hand_back(result) if static and is_cache_returned else result
        finally:
            self._stop_decoding()

    def _prefill(self, input_ids: Tensor, config: Any, arguments: dict[str, Any], **options: Any) -> Any:
        outputs = self._model._prefill(input_ids, config, arguments, **options)
        if self._outcome.reason is not None:
            return outputs
        # Here the GPU is still busy with the prompt, which hides some of the checks.
        try:
            check_step_arguments(self._model, arguments)
            cache_name = next(name for name in CACHE_NAMES if name in arguments)
            cache = outputs[cache_name]
            self._decoder = Decoder(
                self._model, cache, len(input_ids), self._graph_cache, self._outcome, self._is_cache_given
            )
            if self._may_change:
                self._decoder.watch_model()
            self._output_class, self._cache_field = type(outputs), {cache_name: cache}
        except NotCovered as reason:
            self._outcome.reason = str(reason)
        return outputs

    def prepare_inputs_for_generation(self, input_ids: Tensor, **arguments: Any) -> dict[str, Any]:
        """A step that has not started early starts here: the GPU is idle until its launch."""
        if self._decoder is not None:
            try:
                return {"fused_logits": self._decoder.decode(input_ids, arguments)}
            except NotCovered as reason:
                self._outcome.reason = str(reason)
            self._stop_decoding()
        return self._model.prepare_inputs_for_generation(input_ids, **arguments)

    def __call__(self, fused_logits: Tensor | None = None, **inputs: Any) -> Any:
        if fused_logits is None:
            return self._model(**inputs)
        return self._output_class(logits=fused_logits, **self._cache_field)

    def _start_early(self, input_ids: Tensor) -> None:
        if self._decoder is not None:
            self._decoder.start_early(input_ids)

    def _stop_decoding(self, keep_step: bool = False) -> None:
        decoder, self._decoder = self._decoder, None
        if decoder is not None:
            decoder.close(keep_step)
