"""A language model's loss, with no fp32 copy of its logits."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..ops.loss import cross_entropy
from ..patching.guards import is_plain_tensor


def next_token_loss(
    logits: Tensor,
    labels: Any,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Any = None,
) -> Tensor | None:
    """As transformers' `ForCausalLMLoss`. None where that has to run, be it only for its error."""
    targets = labels if shift_labels is None else shift_labels
    if not (
        is_plain_tensor(logits)
        and logits.is_contiguous()
        and type(targets) is Tensor
        and targets.dtype == torch.int64
        and targets.numel() * logits.shape[-1] == logits.numel() > 0
    ):
        return None
    if shift_labels is None:
        targets = functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    targets = targets.to(logits.device).flatten().contiguous()
    total = cross_entropy(logits.view(len(targets), -1), targets, ignore_index)[0].sum()
    counts = targets != ignore_index
    # As in stock. The kernel's NaN alone would be dropped in silence, by a loss scaler or Trainer's log.
    is_class = targets.clamp(0, logits.shape[-1] - 1) == targets
    torch._assert_async(
        (is_class >= counts).all(), "labels must be tokens of the vocabulary, or ignore_index"
    )
    count = counts.sum() if num_items_in_batch is None else num_items_in_batch
    return total / (count.to(total.device) if isinstance(count, Tensor) else count)
