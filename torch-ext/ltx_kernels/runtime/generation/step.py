"""One decoding step, on buffers whose addresses a graph can record."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...fused.decode_step import StepInputs, step_layer, step_logits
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
        self.length = new(1, dtype=torch.int32)
        self.mask = new((plan.batch, 1, 1, plan.capacity), dtype=torch.bool) if plan.is_padded else None
        tables = (len(weights.rotary.frequencies()), 2, plan.batch, weights.rotary_dim)  # cos and sin
        self.rotations = new((plan.capacity, *tables), dtype=torch.float32)  # by slot
        self.rotation = torch.zeros_like(self.rotations[0])
        no_turn = self.rotation.new_zeros((1, weights.head_dim))
        ropes: dict[Any, Any] = {
            None: (no_turn + 1, no_turn),
            **dict(enumerate(map(Tensor.unbind, self.rotation))),
        }
        gates: dict[float, Any] = {1: (None, None)}
        for factor in {layer.residual_factor for layer in weights.layers} - {1}:
            values, table, _ = constant_gate(self.embedded, factor)
            gates[factor] = values[0], table
        self.inputs = StepInputs(
            self.length.expand(plan.batch), self.mask, ropes, gates, new(self.embedded.shape[1])
        )
        self.caches: list[Tensor] = []  # the first binding fills it
        self.graph: Any = None

    def cache_bytes(self) -> int:
        return sum(each.nbytes for each in self.caches)

    def prepare(self, weights: Weights, tokens: Tensor, slot: int) -> None:
        """What takes PyTorch's kernels, which a graph of ours cannot hold."""
        weights.embed(tokens, self.embedded)
        self.rotation.copy_(self.rotations[slot])
        self.length.fill_(slot + 1)

    def launch(self, weights: Weights) -> Tensor:
        """From what has been prepared to logits, `[B, 1, vocabulary]`."""
        x = self.embedded
        for layer, cache in zip(weights.layers, self.caches):
            x = step_layer(layer, x, cache.transpose(2, 3).unbind(), self.inputs)
        return step_logits(x, weights.norm, weights.head, self.inputs.zeros)[:, None]
