"""Cross-entropy straight from 16-bit logits. Backward keeps only those and the log-sum-exps."""

from __future__ import annotations

import torch
from torch import Tensor

from . import checks
from .registration import Backward, backward_op, like_first, op


def _like_rows(logits: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    losses = logits.new_empty(len(logits), dtype=torch.float32)
    return losses, torch.empty_like(losses)


@backward_op(lambda grad, logits, *_: like_first(logits))
def cross_entropy_backward(
    grad: Tensor, logits: Tensor, labels: Tensor, lse: Tensor, ignore_index: int
) -> Tensor:
    is_target = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
    grads = grad[:, None] * (logits.float().softmax(-1) - is_target.float())
    return grads.masked_fill((labels == ignore_index)[:, None], 0).to(logits.dtype)


def _backward(grad: Tensor, _: Tensor, logits: Tensor, labels: Tensor, lse: Tensor, ignored: int) -> Tensor:
    return cross_entropy_backward(grad.contiguous(), logits, labels, lse, ignored)


def _gradient(outputs: tuple[Tensor, Tensor], logits: Tensor, labels: Tensor, ignored: int) -> Backward:
    return Backward(_backward, (logits, labels, outputs[1]), (ignored,))


@op(_like_rows, gradient=_gradient)
def cross_entropy(logits: Tensor, labels: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Each row's loss, and its log-sum-exp, which has no gradient. Both are zero for an ignored row.

    A label that is no class raises here, and gives NaN on a GPU, where PyTorch would end the CUDA context.
    """
    is_matrix = logits.dim() == 2 and logits.is_contiguous() and logits.shape[1] > 0
    checks.require(is_matrix, "logits", "be contiguous [rows, classes]")
    checks.require(
        labels.dtype == torch.int64 and labels.shape == logits.shape[:1], "labels", "be int64 [rows]"
    )
    wide = logits.float()
    losses = torch.ops.aten.cross_entropy_loss(wide, labels, None, 0, ignore_index)
    return losses, wide.detach().logsumexp(-1).masked_fill(labels == ignore_index, 0)
