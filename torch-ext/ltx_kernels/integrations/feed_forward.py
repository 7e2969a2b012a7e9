"""The feed-forward network."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..ops.unchecked import gelu, linear
from ..reference.linear import GELU, GELU_TANH
from . import fp8
from .choice import takes_fp8, takes_our_product
from .forwards import Patch
from .fp8 import Quantized
from .hidden import Hidden, Modulation, add_projection
from .plain import bare_patch, is_idle_dropout, is_plain_linear, is_plain_tensor, needs_gradients


def _activation(module: Any) -> int:
    return GELU_TANH if module.approximate == "tanh" else GELU


class ProjectAndGelu(Patch):
    summary = "GELU in the product"
    signatures = ("hidden_states",)
    reads = "proj"
    fp8_layers = "proj"

    def __call__(self, hidden_states: Tensor) -> Tensor:
        module, x = self.module, hidden_states
        proj, tanh = module.proj, module.approximate == "tanh"
        if self.fp8 and takes_fp8(x, proj):
            return fp8.project(proj, Quantized.of(x), _activation(module))
        if takes_our_product(x, proj):
            return linear(x, proj.weight, proj.bias, _activation(module), None, None, None, 0)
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
    fp8_layers = "net.2"

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.stock(*args, **kwargs)

    def takes_quantized(self, x: Tensor) -> bool:
        """Whether both products can run in FP8, with nothing between them but the GELU."""
        if not self.fp8:
            return False
        first, *dropouts, last = self.module.net
        return (
            bare_patch(first, ProjectAndGelu) is not None
            and all(map(is_idle_dropout, dropouts))
            and takes_fp8(x, first.proj)
            and takes_fp8(x, last)
        )

    def add_to(self, residual: Tensor, gate: Modulation, x: Tensor | Quantized) -> Hidden:
        """`residual + gate * ff(x)`."""
        *layers, last = self.module.net
        if isinstance(x, Quantized) or self.takes_quantized(x):
            x = fp8.project_to_fp8(layers[0].proj, Quantized.of(x), _activation(layers[0]))
        else:
            for layer in layers:
                x = layer(x)
        return add_projection(residual, last, x, gate, self.fp8)
