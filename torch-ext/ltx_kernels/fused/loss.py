"""A language model's loss, with no fp32 copy of its logits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..ops.loss import cross_entropy
from ..patching.guards import is_plain_tensor, needs_gradients


def _losses(rows: Tensor, targets: Tensor, ignore_index: int, remake: Callable[[], Tensor] | None) -> Tensor:
    """Backward reads the logits. Stock's does not, so the caller is free to change them in place."""
    if not needs_gradients(rows) or torch.compiler.is_compiling():
        return cross_entropy(rows, targets, ignore_index)[0]
    if remake is None or torch._C._autograd._top_saved_tensors_default_hooks(True):
        return cross_entropy(rows.clone(), targets, ignore_index)[0]
    losses, version = cross_entropy(rows, targets, ignore_index)[0], rows._version
    losses.grad_fn._raw_saved_tensors[0].register_hooks(
        Tensor.detach, lambda saved: saved if saved._version == version else remake().view(saved.shape)
    )
    return losses


def next_token_loss(
    logits: Tensor,
    labels: Any,
    remake: Callable[[], Tensor] | None,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Any = None,
) -> Tensor | None:
    """As transformers' `ForCausalLMLoss`. None where that has to run, be it only for its error.

    `remake` computes the logits again. Without it, backward keeps a copy of them.
    """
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
    total = _losses(logits.view(len(targets), -1), targets, ignore_index, remake).sum()
    counts = targets != ignore_index
    # As in stock. The kernel's NaN alone would be dropped in silence, by a loss scaler or Trainer's log.
    is_class = targets.clamp(0, logits.shape[-1] - 1) == targets
    torch._assert_async(
        (is_class >= counts).all(), "labels must be tokens of the vocabulary, or ignore_index"
    )
    count = counts.sum() if num_items_in_batch is None else num_items_in_batch
    return total / (count.to(total.device) if isinstance(count, Tensor) else count)
