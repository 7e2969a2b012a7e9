"""The registered ops, with the arguments of their references.

Patches call these directly. They have looked at their tensors already, and at small sizes a step is
bound by Python, not by the GPU. Those with no checked twin are private.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..reference import activations, norms, rotary
from ..reference.attention import attention as attention_reference
from ..reference.linear import linear as linear_reference
from ..reference.linear import linear_glu as glu_reference
from ..reference.linear import linear_kv as kv_reference
from ..reference.linear import linear_qkv as qkv_reference
from . import arch, gradients
from .registration import like_first_two, register


def _like_half(x: Tensor, tanh: bool) -> Tensor:
    return x.new_empty((*x.shape[:-1], x.shape[-1] // 2))


def _like_attention(q: Tensor, *others: object) -> tuple[Tensor, Tensor]:
    return_lse = others[-2]
    lse_shape = (q.shape[0], q.shape[2], q.shape[1]) if return_lse else (0,)
    return q.new_empty(q.shape), q.new_empty(lse_shape, dtype=torch.float32)


def _like_product(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def _like_products(x: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
    return tuple(_like_product(x, weight) for weight in others[:-1:2])


rmsnorm = register(norms.rmsnorm, gradient=gradients.rmsnorm)
add_rmsnorm = register(norms.add_rmsnorm, like_first_two, gradient=gradients.add_rmsnorm)
layernorm = register(norms.layernorm, gradient=gradients.layernorm)
adaln = register(norms.adaln, gradient=gradients.adaln)
add_adaln = register(norms.add_adaln, like_first_two, gradient=gradients.add_adaln)
gated_add = register(norms.gated_add, gradient=gradients.gated_add)

gelu = register(activations.gelu, gradient=gradients.gelu)
geglu = register(activations.geglu, _like_half, gradient=gradients.geglu)
silu = register(activations.silu, gradient=gradients.silu)
swiglu = register(activations.swiglu, gradient=gradients.swiglu)

rope = register(rotary.rope, gradient=gradients.rope)
rope_qk = register(rotary.rope_qk, like_first_two, gradient=gradients.rope_qk)
norm_rope_qk = register(rotary.norm_rope_qk, like_first_two, gradient=gradients.norm_rope_qk)
rope_3d = register(rotary.rope_3d)

attention = arch.switched("attention", register(attention_reference, _like_attention))

linear = arch.switched("product", register(linear_reference, _like_product))
linear_qkv = arch.switched("product", register(qkv_reference, _like_products))
linear_kv = arch.switched("product", register(kv_reference, _like_products))
linear_glu = arch.switched("product", register(glu_reference, _like_product))
