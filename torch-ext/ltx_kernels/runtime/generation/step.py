"""One decoding step, on buffers whose addresses a graph can record."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...fused.decoder import step_layer, step_logits
from ...fused.residual import constant_gate
from .weights import Weights

CAPACITY_STEP = 256


def capacity_for(tokens: int) -> int:
    """A quarter more, so that a long text is moved and recorded anew only a few times."""
    wanted = tokens + max(CAPACITY_STEP, tokens // 4)
    return -(-wanted // CAPACITY_STEP) * CAPACITY_STEP


class Plan(NamedTuple):
    """Two steps with equal plans are the same launches."""

    weights: object  # their fingerprint
    batch: int
    capacity: int
    is_padded: bool
    stream: object


class Step:
    """It holds no weights, so one that waits for the next call keeps none alive."""

    def __init__(self, plan: Plan, weights: Weights) -> None:
        new = weights.embedding.new_zeros
        self.plan = plan
        self.embedded = new((plan.batch, weights.embedding.shape[1]))
        self.length = new(1, dtype=torch.int32)  # of the cache, with the step's token
        self.mask = new((plan.batch, 1, 1, plan.capacity), dtype=torch.bool) if plan.is_padded else None
        self.rotations = new((plan.capacity, 2, plan.batch, weights.head_dim))  # cos and sin, by slot
        self.rotation = new(self.rotations.shape[1:])
        self.no_rotation = new((1, weights.head_dim)) + 1, new((1, weights.head_dim))
        self.gates: dict[float, tuple[Any, Any]] = {1: (None, None)}  # by residual factor
        for factor in {layer.residual_factor for layer in weights.layers} - {1}:
            values, table, _ = constant_gate(self.embedded, factor)
            self.gates[factor] = values[0], table
        self.caches: list[Tensor] = []  # the first binding fills it
        self.graph: Any = None

    def cache_bytes(self) -> int:
        return sum(each.nbytes for each in self.caches)

    def prepare(self, weights: Weights, tokens: Tensor, slot: int) -> None:
        """What takes PyTorch's kernels, which a graph of ours cannot hold."""
        torch.index_select(weights.embedding, 0, tokens.to(self.embedded.device), out=self.embedded)
        if weights.embedding_factor != 1:
            self.embedded.mul_(weights.embedding_factor)
        self.rotation.copy_(self.rotations[slot])
        self.length.fill_(slot + 1)

    def launch(self, weights: Weights) -> Tensor:
        """From what has been prepared to logits, `[B, 1, vocabulary]`."""
        x, lengths = self.embedded, self.length.expand(self.plan.batch)
        rotation = self.rotation.unbind()
        for layer, cache in zip(weights.layers, self.caches):
            rope, gate = rotation if layer.has_rope else self.no_rotation, self.gates[layer.residual_factor]
            x = step_layer(layer, x, rope, gate, cache.transpose(2, 3).unbind(), lengths, self.mask)
        return step_logits(x, weights.norm, weights.head)[:, None]
