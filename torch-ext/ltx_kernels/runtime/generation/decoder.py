"""The decoding steps of one `generate()` call."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...patching.report import Generation
from .. import graphs
from ..graph_cache import GraphCache
from ..graph_guard import GraphGuard
from . import kv_cache
from .coverage import NotCovered, check_batch, require
from .step import Plan, Step, capacity_for
from .weights import Weights

MAX_KEPT_BYTES = 2**30


def _guard_for(weights: Weights) -> GraphGuard:
    read, rotary = weights.reader, weights.rotary
    if not rotary.is_fixed():  # it is then called at every step, and may do as it likes
        modules = [each for each in read.modules if each is not rotary.module]
        return GraphGuard(modules, read.parameters, containers=read.containers)
    # A step reads parameters where they lie, but frequencies through a table that was made from them.
    return GraphGuard(read.modules, read.parameters, rotary.frequencies(), read.containers)


class Decoder:
    def __init__(
        self,
        model: Any,
        cache: Any,
        batch: int,
        graph_cache: GraphCache[Step],
        outcome: Generation,
        is_cache_given: bool,
    ) -> None:
        """A cache that the caller gave is current after every step; another only when it is next read."""
        check_batch(batch)
        self._weights = Weights(model)
        self._fingerprint = self._weights.fingerprint()
        self._guard: GraphGuard | None = None
        self._device = self._weights.embedding.device
        self._has_fixed_rope = self._weights.rotary.is_fixed()
        self._is_cache_given, self._is_long = is_cache_given, False
        self._cache, self._graph_cache, self._outcome = cache, graph_cache, outcome
        self._binding: kv_cache.KVCacheBinding | None = None
        self._step, self._may_record = graph_cache.take(), True
        self._early: graphs.EarlyReplay | None = None

    def watch_model(self) -> None:
        """At every step from now on. For a small model that takes longer than the step."""
        self._guard = _guard_for(self._weights)

    def start_early(self, input_ids: Tensor) -> None:
        """Starts the step that the next `decode` would, if a replay is all that it takes."""
        step, binding = self._step, self._binding
        if step is None or step.graph is None or binding is None or binding.is_full():
            return
        if self._has_fixed_rope and graphs.can_replay(self._device):
            step.prepare(self._weights, input_ids.select(1, -1), binding.end)
            self._early = graphs.EarlyReplay(step.graph, self._device)
            self._early.start()

    def decode(self, input_ids: Tensor, arguments: Mapping[str, Any]) -> Tensor:
        """The logits after the last of `input_ids`. If it raises `NotCovered`, the cache is as it was."""
        logits = self._join_early()
        self._check_length(input_ids.shape[1])
        if self._binding is not None and self._binding.is_full():
            self._binding.show_tokens()
            self._binding = self._step = None  # the cache's views keep each buffer until it has been copied
        if self._binding is None or self._step is None:
            self._binding, self._step = self._bind(len(input_ids), arguments)
        step, binding = self._step, self._binding
        if not self._has_fixed_rope:
            self._weights.rotary.fill(
                step.rotations[binding.end, None], step.embedded, arguments["position_ids"]
            )
        is_replayed = logits is not None or (step.graph is not None and graphs.can_replay(self._device))
        if logits is None:
            step.prepare(self._weights, input_ids.select(1, -1), binding.end)
            logits = step.graph.replay() if is_replayed else self._launch(step)

        # The GPU is busy now, so the rest is free. A step that should not have run did no harm: it read
        # weights that are held here, and wrote to a slot that the cache does not show yet.
        require(not (self._guard and self._guard.sees_change()), "the model changed during the call")
        require(not (self._is_cache_given and binding.is_disturbed()), "the cache changed during the call")
        binding.end += 1
        if self._is_cache_given:
            binding.show_tokens()
        self._outcome.fused_steps = (self._outcome.fused_steps or 0) + 1
        self._outcome.replayed_steps += is_replayed
        return self._weights.finish(logits)

    def close(self, keep_step: bool) -> None:
        """A step may be kept only if nobody can reach the cache, whose tensors are views of its buffers."""
        self._join_early()
        if self._binding is not None:
            self._binding.show_tokens()
        step, self._step, self._binding = self._step, None, None
        if keep_step and step is not None and step.cache_bytes() <= MAX_KEPT_BYTES:
            self._graph_cache.put(step, [each.untyped_storage() for each in self._weights.reader.parameters])

    def _check_length(self, tokens: int) -> None:
        """The model's own `prepare_inputs_for_generation` drops a cache that was made for a short text."""
        limit = self._weights.short_context
        if limit is not None and tokens > limit and not self._is_long:
            if self._binding is not None:
                self._binding.show_tokens()
            require(self._cache.get_seq_length() > limit, f"the text has outgrown {limit} tokens")
            self._is_long = True

    def _join_early(self) -> Tensor | None:
        logits = None if self._early is None else self._early.join()
        self._early = None
        return logits

    def _launch(self, step: Step) -> Tensor:
        if not (self._may_record and graphs.can_replay(self._device)):
            return step.launch(self._weights)
        logits, step.graph = graphs.record(functools.partial(step.launch, self._weights), self._device)
        self._may_record = step.graph is not None
        return logits

    def _bind(self, batch: int, arguments: Mapping[str, Any]) -> tuple[kv_cache.KVCacheBinding, Step]:
        """At the first step, and whenever the buffers are full."""
        kv_cache.check(self._cache, self._weights, batch)
        held, mask = kv_cache.tokens_held(self._cache), arguments.get("attention_mask")
        if mask is not None:
            shape = (batch, self._cache.get_seq_length() + 1)
            require(mask.shape == shape, "attention_mask does not cover the cache and the new token")
            mask = None if mask.all() else mask[:, -held - 1 :]
        plan = Plan(
            self._fingerprint,
            batch,
            capacity_for(held),
            mask is not None,
            graphs.current_stream(self._device),
        )
        if self._step is not None and self._step.plan != plan:
            self._step = None  # before its successor takes memory
        try:
            # Buffers made in inference mode could not be written by a later call outside it.
            with torch.inference_mode(False), torch.no_grad():
                step = self._step or Step(plan, self._weights)
                binding = kv_cache.KVCacheBinding(self._cache, step.caches, plan.capacity)
        except torch.OutOfMemoryError:
            raise NotCovered("there is no memory for a KV cache with spare capacity") from None
        if step.mask is not None and mask is not None:
            step.mask.fill_(True)
            step.mask[:, 0, 0, : held + 1].copy_(mask)
        if self._has_fixed_rope:
            self._weights.rotary.fill(step.rotations[held:], step.embedded, arguments["position_ids"])
        return binding, step
