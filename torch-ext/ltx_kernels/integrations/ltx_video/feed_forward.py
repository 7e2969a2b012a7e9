"""The feed-forward network."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...ops.unchecked import gelu, linear
from ...reference.linear import GELU, GELU_TANH
from ..choice import takes_our_product
from ..forwards import Patch
from ..plain import (
    is_plain_linear,
    is_plain_tensor,
    needs_gradients,
)
from .hidden import Hidden, Modulation, add_projection


class ProjectAndGelu(Patch):
    summary = "GELU in the product"
    signatures = ("hidden_states",)
    reads = "proj"

    def __call__(self, hidden_states: Tensor) -> Tensor:
        module, x = self.module, hidden_states
        proj, tanh = module.proj, module.approximate == "tanh"
        if takes_our_product(x, proj):
            return linear(x, proj.weight, proj.bias, GELU_TANH if tanh else GELU, None, None, None, 0)
        # cuBLASLt's epilogue is the tanh form; the op has no gradient, and on the CPU it is the erf form.
        if (
            tanh
            and x.is_cuda
            and is_plain_linear(proj, x)
            and proj.bias is not None
            and not needs_gradients(x, proj.weight, proj.bias)
        ):
            rows = torch._addmm_activation(
                proj.bias, x.reshape(-1, x.shape[-1]), proj.weight.t(), use_gelu=True
            )
            return rows.view(*x.shape[:-1], rows.shape[-1])
        projected = proj(x)
        return gelu(projected, tanh) if is_plain_tensor(projected) else module.gelu(projected)


class FeedForward(Patch):
    summary = "gate + residual in the product"
    signatures = ("hidden_states args kwargs",)
    reads = "net"

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.stock(*args, **kwargs)

    def add_to(self, residual: Tensor, gate: Modulation, x: Tensor) -> Hidden:
        """`residual + gate * ff(x)`."""
        *layers, last = self.module.net
        for layer in layers:
            x = layer(x)
        return add_projection(residual, last, x, gate)
