"""Norms and modulation that a model computes in fp32, between tensors of 16 bits."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ..patching.guards import are_beside, needs_gradients
from ..patching.pending import Activation, value
from .norm_modulate import PendingNorm, fusable
from .residual import Modulation, PendingResidual, modulations


def modulations_in_fp32(embedding: Tensor, table: Tensor) -> list[Modulation]:
    """From `[B, 1 or S, n or 1, D]` and `[n, D]`.

    A GEMM's epilogue and the fastest norms take one dtype, and add their two terms in fp32. So where all rows
    share one sum, the terms become that sum rounded and what the rounding lost: twice the significant bits.
    """
    if (
        embedding.shape[:2] == (1, 1)
        and embedding.element_size() < table.element_size()
        and are_beside(embedding, table)
        and not needs_gradients(embedding, table)
        and not torch.compiler.is_compiling()  # Inductor drops the rounding, and so the second term
    ):
        total = table + embedding
        embedding = total.to(embedding.dtype)
        table = torch.sub(total, embedding, out=torch.empty_like(embedding))[0, 0]
    return modulations(embedding, table, in_fp32=True)


def norm_in_fp32(module: nn.Module, x: Activation) -> Activation:
    """`module(x.float())`, rounded to x's dtype."""
    x = x if isinstance(x, PendingResidual) else value(x)
    found = fusable(module, x)
    if found is None:
        rows = value(x)
        return module(rows.float()).type_as(rows)
    is_unsummed = isinstance(x, PendingResidual) and x.update is not None
    if not is_unsummed or found.bias is None or torch.is_grad_enabled():
        return PendingNorm(found, x)
    # Only a modulated norm adds a gated residual, so the bias goes as a shift.
    zeros = torch.zeros_like(found.bias)
    scale, shift = Modulation(zeros, zeros), Modulation(found.bias, zeros)
    return PendingNorm(found._replace(bias=None), x, scale, shift)
