"""The backward ops, with the arguments of their references. Private: `gradients` says what they take."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..reference import backward
from .registration import is_transformed, like_first, like_first_two, register


def _register(reference: Callable[..., Any], fake: Callable[..., Any] = like_first) -> Callable[..., Any]:
    op = register(reference, fake, differentiable=False)

    def call(*args: object) -> Any:
        """A gradient that is to be differentiated in turn has to come from PyTorch's own ops."""
        return reference(*args) if torch.is_grad_enabled() or is_transformed() else op(*args)

    return call


def _like_wanted(grad: Tensor, wanted: int, *parameters: Any) -> list[Tensor]:
    return [
        like_first(each) if wanted >> bit & 1 else grad.new_empty(0) for bit, each in enumerate(parameters)
    ]


def _like_norm(grad: Tensor, *others: Any) -> tuple[Tensor, ...]:
    _, _, weight, bias, _, _, wanted = others
    return (like_first(grad), *_like_wanted(grad, wanted, weight, bias))


def _like_adaln(grad: Tensor, *others: Any) -> tuple[Tensor, ...]:
    _, _, _, gate, *parameters, _, _, wanted = others
    grad_update = grad.new_empty(0 if gate is None else grad.shape)
    return (grad_update, like_first(grad), *_like_wanted(grad, wanted, gate, *parameters))


def _like_gated_add(grad: Tensor, *others: Any) -> tuple[Tensor, ...]:
    _, gate, gate_table, wanted = others
    return (like_first(grad), *_like_wanted(grad, wanted, gate, gate_table))


def _like_second(grad: Tensor, x: Tensor, tanh: bool) -> Tensor:
    return like_first(x)


norm = _register(backward.norm_backward, _like_norm)
adaln = _register(backward.adaln_backward, _like_adaln)
gated_add = _register(backward.gated_add_backward, _like_gated_add)

gelu = _register(backward.gelu_backward)
geglu = _register(backward.geglu_backward, _like_second)
silu = _register(backward.silu_backward)
swiglu = _register(backward.swiglu_backward, like_first_two)

rope = _register(backward.rope_backward)
rope_qk = _register(backward.rope_qk_backward, like_first_two)
