"""Patches of norm modules. A parent's patch asks them for the parameters to fuse."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor, nn

from ..ops.unchecked import layernorm, rmsnorm
from .forwards import Patch
from .plain import are_alike, are_beside, bare_patch, is_autocast
from .promotion import promoted_rmsnorm


class Norm(NamedTuple):
    weight: Tensor | None
    eps: float
    centered: bool = False


class NormPatch(Patch):
    summary = "one kernel"

    def norm(self, x: Tensor) -> Norm | None:
        """The module as a bias-free norm over x's last dimension that keeps x's dtype, if it is one."""
        raise NotImplementedError

    def __call__(self, x: Tensor) -> Tensor:
        norm = self.norm(x)
        if norm is None:
            return self.stock(x)
        return (
            layernorm(x, norm.weight, None, norm.eps) if norm.centered else rmsnorm(x, norm.weight, norm.eps)
        )


def fusable_norm(module: nn.Module, x: Tensor) -> Norm | None:
    patch = bare_patch(module, NormPatch)
    return None if patch is None else patch.norm(x)


def fusable_rmsnorm(module: nn.Module, x: Tensor) -> Norm | None:
    norm = fusable_norm(module, x)
    return None if norm is None or norm.centered else norm


class QkNorms(NamedTuple):
    weights: tuple[Tensor | None, Tensor | None]
    eps: float


def fusable_qk_norms(q_module: nn.Module, k_module: nn.Module, query: Tensor, key: Tensor) -> QkNorms | None:
    """The two as the RoPE kernel takes them, if it can: RMSNorms with one eps."""
    q_norm, k_norm = fusable_rmsnorm(q_module, query), fusable_rmsnorm(k_module, key)
    if q_norm is None or k_norm is None or q_norm.eps != k_norm.eps:
        return None
    return QkNorms((q_norm.weight, k_norm.weight), q_norm.eps)


def _fits(x: Tensor, weight: Tensor | None) -> bool:
    return are_alike(x, weight) and (weight is None or weight.shape == x.shape[-1:])


class TransformersRMSNorm(NormPatch):
    signatures = ("hidden_states",)
    reads = "weight variance_epsilon"

    def norm(self, x: Tensor) -> Norm | None:
        module = self.module
        return Norm(module.weight, module.variance_epsilon) if _fits(x, module.weight) else None

    def __call__(self, hidden_states: Tensor) -> Tensor:
        weight = self.module.weight
        if not are_beside(hidden_states, weight) or weight.shape != hidden_states.shape[-1:]:
            return self.stock(hidden_states)
        return promoted_rmsnorm(hidden_states, weight, self.module.variance_epsilon)


class DiffusersRMSNorm(NormPatch):
    signatures = ("hidden_states",)
    reads = "weight bias eps"

    def norm(self, x: Tensor) -> Norm | None:
        module = self.module
        return Norm(module.weight, module.eps) if module.bias is None and _fits(x, module.weight) else None

    def __call__(self, hidden_states: Tensor) -> Tensor:
        return super().__call__(hidden_states)


class TorchRMSNorm(NormPatch):
    signatures = ("x",)
    reads = "weight eps normalized_shape"

    def norm(self, x: Tensor) -> Norm | None:
        module = self.module
        if module.eps is None or not _fits(x, module.weight) or module.normalized_shape != x.shape[-1:]:
            return None
        # Autocast gives PyTorch's norms a dtype that depends on the device and the version.
        return None if is_autocast(x) else Norm(module.weight, module.eps, isinstance(module, nn.LayerNorm))


class TorchLayerNorm(TorchRMSNorm):
    signatures = ("input",)
    reads = "weight bias eps normalized_shape"

    def norm(self, x: Tensor) -> Norm | None:
        return super().norm(x) if self.module.bias is None else None

    def __call__(self, input: Tensor) -> Tensor:
        norm, bias = super().norm(input), self.module.bias
        if norm is None or not _fits(input, bias):
            return self.stock(input)
        return layernorm(input, norm.weight, bias, norm.eps)
