"""Stateless layers for `kernels.kernelize` and transformers' `use_kernels`, under their Hub names."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from .fused.norm_modulate import promoted_rmsnorm
from .ops.activations import gelu_op, silu
from .ops.rope import rope_qk

__all__ = ["GeLU", "GeluTanh", "RMSNorm", "SiLU", "rotary_pos_emb"]


class RMSNorm(nn.Module):
    can_torch_compile = True
    has_backward = True

    weight: Tensor
    variance_epsilon: float

    def forward(self, hidden_states: Tensor) -> Tensor:
        return promoted_rmsnorm(hidden_states, self.weight, self.variance_epsilon)


class rotary_pos_emb(nn.Module):
    """Rotate-half, of `[B, H, S, D]` or, with `unsqueeze_dim=2`, `[B, S, H, D]`."""

    can_torch_compile = True
    has_backward = True

    def forward(
        self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
    ) -> tuple[Tensor, Tensor]:
        if 2 * cos.shape[-1] == q.shape[-1]:  # GPT-OSS stores one half of its tables
            cos, sin = torch.cat([cos, cos], dim=-1), torch.cat([sin, sin], dim=-1)
        inputs = [q, k, cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)]
        heads_axis = unsqueeze_dim % inputs[2].dim() + 4 - inputs[2].dim()
        inputs = [each[(None,) * (4 - each.dim())].movedim(heads_axis, 2) for each in inputs]
        q_out, k_out = rope_qk(*inputs, False)
        return q_out.movedim(2, heads_axis).view(q.shape), k_out.movedim(2, heads_axis).view(k.shape)


class SiLU(nn.Module):
    can_torch_compile = True
    has_backward = True

    def forward(self, hidden_states: Tensor) -> Tensor:
        return silu(hidden_states)


class GeLU(nn.Module):
    can_torch_compile = True
    has_backward = True

    def forward(self, hidden_states: Tensor) -> Tensor:
        return gelu_op(hidden_states, False)


class GeluTanh(nn.Module):
    can_torch_compile = True
    has_backward = True

    def forward(self, hidden_states: Tensor) -> Tensor:
        return gelu_op(hidden_states, True)
