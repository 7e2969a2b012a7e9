"""Where a patched model takes our kernel and where PyTorch's. docs/benchmarks.md has the measurements."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..reference.fp8 import MAX_WIDTH
from .plain import are_alike, is_autocast, is_plain_linear, needs_gradients

TUNED_HEAD_SIZES = (64, 128)
# With fewer, a product has too few tiles for a kernel that does not split its sums.
MIN_PRODUCT_TOKENS = 1024
MIN_PRODUCT_OUTPUTS = 1024 * 2048
MIN_CPU_PRODUCT_TOKENS = 32  # the reference widens the weights on every call
# The major versions of the GPUs that get FP8. Hopper's kernels join once they have passed on one; until then
# tests and benchmarks set this.
FP8_GPUS: tuple[int, ...] = ()


def takes_our_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """For `[B, S, H, D]` tensors and a 4-D mask."""
    if not are_alike(query, key, value) or is_autocast(query) or needs_gradients(query, key, value, mask):
        return False
    if mask is not None and not _is_mask_of_keys(mask, query):
        return False
    _, queries, _, head_size = query.shape
    if query.is_cpu:  # the reference, so that the same patch code runs with no GPU
        return head_size % 8 == 0 and head_size <= max(TUNED_HEAD_SIZES)
    if query.dtype == torch.float32 or head_size not in TUNED_HEAD_SIZES:
        return False
    major = _major(query.device)
    if queries == 1:
        return major >= 8 or query.dtype == torch.float16
    return major == 9


def takes_our_product(x: Tensor, *layers: Any) -> bool:
    """For one launch over `layers`, which all take x."""
    tokens = x.numel() // max(x.shape[-1], 1)
    if tokens < (MIN_CPU_PRODUCT_TOKENS if x.is_cpu else MIN_PRODUCT_TOKENS):
        return False
    features = 0
    for layer in layers:
        if not is_plain_linear(layer, x) or needs_gradients(x, layer.weight, layer.bias):
            return False
        rows, depth = layer.weight.shape
        if rows % 8 or depth % 8 or not rows:
            return False
        features += rows
    return x.is_cpu or (
        x.dtype != torch.float32 and tokens * features >= MIN_PRODUCT_OUTPUTS and _major(x.device) == 9
    )


def takes_fp8(x: Tensor, *layers: Any) -> bool:
    """For a patch that was asked for FP8. x may be any tensor with the input's tokens, dtype and device."""
    return (
        not torch.is_grad_enabled()
        and x.dtype != torch.float32
        and takes_our_product(x, *layers)
        and all(
            layer.weight.shape[1] % 16 == 0 and 0 < layer.weight.shape[1] <= MAX_WIDTH for layer in layers
        )
        and (x.is_cpu or _major(x.device) in FP8_GPUS)
    )


def fp8_objection(gpu: torch.device) -> str | None:
    major = _major(gpu)
    if major in FP8_GPUS:
        return None
    return "its kernels have not run on a GPU yet" if major == 9 else "it needs a Hopper GPU"


def _major(gpu: torch.device) -> int:
    return torch.cuda.get_device_properties(gpu).major


def _is_mask_of_keys(mask: Tensor, query: Tensor) -> bool:
    return (
        type(mask) is Tensor
        and mask.dim() == 4
        and mask.shape[2] == 1
        and mask.dtype in (torch.bool, query.dtype)
        and mask.device == query.device
    )
