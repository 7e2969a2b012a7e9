"""The layers that diffusers' transformer blocks have in common: adaptive norms and feed-forward networks."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from ..ops.unchecked import adaln, geglu, linear_glu
from ..reference.linear import GELU
from .choice import takes_our_product
from .feed_forward import FeedForward, ProjectAndGelu
from .forwards import Patch
from .hidden import Hidden, Modulation, norm_and_modulate
from .norms import DiffusersRMSNorm, TorchLayerNorm, TorchRMSNorm, fusable_norm
from .plain import are_alike, bare_patch, is_plain_tensor, linear_parameters
from .products import project


class AdaNormZeroSingle(Patch):
    summary = "norm + modulation"
    signatures = ("x emb",)
    reads = "silu linear norm"

    def __call__(self, x: Tensor, emb: Tensor | None = None) -> tuple[Tensor, ...]:
        return _modulate(self.module, x, emb, 3)


class AdaNormZero(Patch):
    summary = "norm + modulation"
    signatures = ("x timestep class_labels hidden_dtype emb",)
    reads = "emb silu linear norm"

    def __call__(
        self,
        x: Tensor,
        timestep: Tensor | None = None,
        class_labels: Tensor | None = None,
        hidden_dtype: Any = None,
        emb: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        embedder = self.module.emb
        if embedder is not None:
            emb = embedder(timestep, class_labels, hidden_dtype=hidden_dtype)
        return _modulate(self.module, x, emb, 6)


def _modulate(module: Any, x: Tensor, embedding: Tensor | None, count: int) -> tuple[Tensor, ...]:
    """Of the `count` vectors made from the embedding, two modulate x's norm and the rest are returned."""
    shift, scale, *others = module.linear(module.silu(embedding)).chunk(count, dim=1)
    shift, scale = shift.unsqueeze(1), scale.unsqueeze(1)
    norm = fusable_norm(module.norm, x)
    if norm is None or not are_alike(x, scale) or x.dim() != 3 or scale.shape[0] > x.shape[0]:
        return module.norm(x) * (1 + scale) + shift, *others
    return adaln(x, scale, None, shift, None, *norm), *others


def per_sample(*vectors: Tensor) -> list[Modulation]:
    """From `[B, D]` vectors. The kernels that add a residual want a table, so they get zeros."""
    zeros = vectors[0].new_zeros(vectors[0].shape[-1])
    return [Modulation(vector.unsqueeze(1), zeros) for vector in vectors]


class ProjectAndGeglu(Patch):
    summary = "GEGLU in the product"
    signatures = ("hidden_states args kwargs",)
    reads = "proj"
    fp8_layers = "proj"

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs:
            return self.stock(hidden_states, *args, **kwargs)
        proj = self.module.proj
        if not self.fp8 and takes_our_product(hidden_states, proj):
            weight, bias = linear_parameters(proj)
            if weight.shape[0] % 16 == 0:  # each half is a layer to the kernel
                up, gate = weight.chunk(2)
                up_bias, gate_bias = (None, None) if bias is None else bias.chunk(2)
                return linear_glu(hidden_states, gate, gate_bias, up, up_bias, GELU, 0)
        projected = project(proj, hidden_states, self.fp8)
        if is_plain_tensor(projected):
            return geglu(projected, False)
        up, gate = projected.chunk(2, dim=-1)
        return up * self.module.gelu(gate)


def add_feed_forward(module: nn.Module, residual: Tensor, gate: Modulation | None, x: Any) -> Tensor:
    """`residual + gate * module(x)`."""
    patch: Any = bare_patch(module, FeedForward)
    return (Hidden(residual, module(x), gate) if patch is None else patch.add_to(residual, gate, x)).value()


def add_modulated_feed_forward(
    norm: nn.Module, module: nn.Module, hidden: Hidden, shift: Modulation, scale: Modulation, gate: Modulation
) -> Tensor:
    """`x + gate * module(norm(x) * (1 + scale) + shift)`, where x is the value of `hidden`."""
    branch, x = norm_and_modulate(norm, hidden, scale, shift)
    return add_feed_forward(module, x, gate, branch)


LAYERS: dict[str, type[Patch]] = {
    "torch.nn.modules.normalization.RMSNorm": TorchRMSNorm,
    "torch.nn.modules.normalization.LayerNorm": TorchLayerNorm,
    "diffusers.models.normalization.RMSNorm": DiffusersRMSNorm,
    "diffusers.models.attention.FeedForward": FeedForward,
    "diffusers.models.activations.GELU": ProjectAndGelu,
    "diffusers.models.activations.GEGLU": ProjectAndGeglu,
    "diffusers.models.normalization.AdaLayerNormZero": AdaNormZero,
    "diffusers.models.normalization.AdaLayerNormZeroSingle": AdaNormZeroSingle,
}
