"""Where a patched model takes our kernel and where PyTorch's. docs/benchmarks.md has the measurements."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from ..ops import paths
from ..reference.fp8 import MAX_WIDTH
from .plain import are_alike, is_autocast, is_plain_linear, is_stock_sdpa, linear_parameters, needs_gradients

TUNED_HEAD_SIZES = (64, 128)
MAX_VECTOR_TOKENS = 16
# With fewer, a product has too few tiles for a kernel that does not split its sums.
MIN_PRODUCT_TOKENS = 1024
MIN_PRODUCT_OUTPUTS = 1024 * 2048
# Several layers in one launch have more tiles, and save launches too.
MIN_JOINT_TOKENS = 128
MIN_JOINT_OUTPUTS = 256 * 4096
MIN_CPU_PRODUCT_TOKENS = 32  # the reference widens the weights on every call
MAX_REPLAYED_WORK = 12_000 * 2048**2  # about 2 ms a block

_IS_SHORT_STEP = ContextVar("is_short_step", default=False)


def takes_our_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """For `[B, S, H, D]` tensors and a 4-D mask."""
    if not are_alike(query, key, value) or is_autocast(query) or needs_gradients(query, key, value, mask):
        return False
    if not is_stock_sdpa():
        return False
    if mask is not None and not _is_mask_of_keys(mask, query):
        return False
    _, queries, _, head_size = query.shape
    if query.is_cpu:  # the reference, so that the same patch code runs with no GPU
        return head_size % 8 == 0 and head_size <= max(TUNED_HEAD_SIZES)
    if query.dtype == torch.float32 or head_size not in TUNED_HEAD_SIZES:
        return False
    return (queries == 1 or paths.takes("attention", query.device)) and has_tensor_cores(query)


def takes_our_product(x: Tensor, *layers: Any) -> bool:
    """For one launch over `layers`, which all take x."""
    tokens = _tokens(x)
    if x.is_cpu:
        return tokens >= MIN_CPU_PRODUCT_TOKENS and _features(x, layers) > 0
    if not x.is_cuda or x.dtype == torch.float32:
        return False
    if tokens <= MAX_VECTOR_TOKENS:
        return has_tensor_cores(x) and _features(x, layers) > 0
    if not torch.compiler.is_compiling() and _IS_SHORT_STEP.get():
        return paths.takes("product", x.device) and has_tensor_cores(x) and _features(x, layers) > 0
    is_joint = len(layers) > 1
    return (
        tokens >= (MIN_JOINT_TOKENS if is_joint else MIN_PRODUCT_TOKENS)
        and paths.takes("product", x.device)
        and has_tensor_cores(x)
        and tokens * _features(x, layers) >= (MIN_JOINT_OUTPUTS if is_joint else MIN_PRODUCT_OUTPUTS)
    )


def takes_fp8(x: Tensor, *layers: Any) -> bool:
    """For a patch that was asked for FP8. x may be any tensor with the input's tokens, dtype and device."""
    return takes_our_product(x, *layers) and allows_fp8(x, *layers)


def allows_fp8(x: Tensor, *layers: Any) -> bool:
    """As `takes_fp8`, once `takes_our_product` has said yes."""
    if torch.is_grad_enabled() or x.dtype == torch.float32:
        return False
    if x.is_cuda and (_tokens(x) < MIN_PRODUCT_TOKENS or paths.major(x.device) != paths.HOPPER):
        return False
    for layer in layers:
        depth = layer.weight.shape[1]
        if depth % 16 or not 0 < depth <= MAX_WIDTH:
            return False
    return True


def has_tensor_cores(x: Tensor) -> bool:
    return x.dtype == torch.float16 or (x.dtype == torch.bfloat16 and paths.major(x.device) >= 8)


def keeps_torch_product(x: Tensor) -> bool:
    """For Llama's output and down projections in 16 bits: in a whole model cuBLAS is 3% faster on them."""
    return x.is_cuda and _tokens(x) > MAX_VECTOR_TOKENS


def waits_for_python(x: Tensor, width: int) -> bool:
    """Whether an FP8 transformer of this width takes less time on x than its launches take."""
    return _tokens(x) * width**2 <= MAX_REPLAYED_WORK


@contextlib.contextmanager
def short_step() -> Iterator[None]:
    """Products of any size are ours: a graph holds only our kernels, and saves more than they lose."""
    token = _IS_SHORT_STEP.set(True)
    try:
        yield
    finally:
        _IS_SHORT_STEP.reset(token)


def fp8_objection(gpu: torch.device) -> str | None:
    if paths.major(gpu) != paths.HOPPER:
        return "it needs a Hopper GPU"
    if "fp8" in paths.failed(gpu):
        return "it FAILED in selftest()"
    return None if paths.takes("product", gpu) else "it needs the product path, which selftest() switched off"


def failure(gpu: torch.device) -> str | None:
    """Why no patch may run on this GPU: every family uses kernels that have no switch."""
    failed = [path for path in paths.failed(gpu) if path != "fp8"]
    return f"{', '.join(failed)} FAILED in selftest() on {gpu}" if failed else None


def _tokens(x: Tensor) -> int:
    return x.numel() // max(x.shape[-1], 1)


def _features(x: Tensor, layers: tuple[Any, ...]) -> int:
    """Of all the layers together, or zero if our kernels cannot stand in for one of them."""
    features = 0
    for layer in layers:
        if not is_plain_linear(layer, x):
            return 0
        weight, bias = linear_parameters(layer)
        rows, depth = weight.shape
        if rows % 8 or depth % 8 or not rows or needs_gradients(x, weight, bias):
            return 0
        features += rows
    return features


def _is_mask_of_keys(mask: Tensor, query: Tensor) -> bool:
    return (
        type(mask) is Tensor
        and mask.dim() == 4
        and mask.shape[2] == 1
        and mask.dtype in (torch.bool, query.dtype)
        and mask.device == query.device
    )
