"""Where our kernel is faster than PyTorch's. docs/benchmarks.md has the measurements.

The CPU takes our references wherever it can, so that the code around them runs with no GPU.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import torch
from torch import Tensor

from . import arch, paths
from .arch import GEMM
from .limits import MAX_GEMV_M

TUNED_HEAD_DIMS = (64, 128)
MAX_SPLIT_K_M = 64  # Hopper's split-K kernel keeps up with cuBLAS while both wait for the weights
# With fewer, cuBLAS's many tile shapes fill the card better.
MIN_GEMM_M, MIN_GEMM_OUTPUTS = 1024, 1024 * 2048
# Several layers in one launch save launches, which is what counts at these sizes. So does an epilogue,
# while K or M is too short for the GEMM to take longer than a launch.
MIN_JOINT_M, MIN_JOINT_OUTPUTS, MAX_SHORT_K, MAX_SHORT_M = 128, 128 * 512, 5120, 128
MIN_INT8_QUERIES, MIN_INT8_KEYS = 2048, 6144  # with fewer, quantising costs what 8 bits save
MIN_BACKWARD_QUERIES, MAX_BACKWARD_KEYS = 1024, {64: 256, 128: 512}  # by head_dim
MIN_CPU_M = 32  # the reference widens the weights on every call
MAX_REPLAYED_WORK = 12_000 * 2048**2  # M times the width squared: about 2 ms a block

# A matrix that is too tall for the chip takes a launch for each column. Past these sizes, fewer than
# MIN_TALL_BATCH of them are faster in PyTorch.
MIN_TALL_BATCH = 4
MAX_HOPPER_ROWS, MAX_HOPPER_REFLECTORS = 2**18, 8192
MAX_OTHER_ROWS = 512

_IS_SHORT_STEP = ContextVar("is_short_step", default=False)


def has_tensor_cores(x: Tensor) -> bool:
    return paths.major(x.device) >= 8 if x.dtype is torch.bfloat16 else x.dtype is torch.float16


def takes_our_attention(query: Tensor) -> bool:
    _, queries, _, head_dim = query.shape
    if query.is_cpu:
        return head_dim <= max(TUNED_HEAD_DIMS)
    is_on = queries == 1 or paths.gpu_takes("attention", query.device)
    return head_dim in TUNED_HEAD_DIMS and is_on and has_tensor_cores(query)


def takes_our_attention_backward(query: Tensor, keys: int) -> bool:
    """cuDNN has a block for each 64 keys of a head, and so leaves the card idle on a short text."""
    _, queries, _, head_dim = query.shape
    is_faster = queries >= MIN_BACKWARD_QUERIES and keys <= MAX_BACKWARD_KEYS.get(head_dim, 0)
    return is_faster and (query.is_cpu or paths.major(query.device) == paths.HOPPER)


def takes_eager_attention(query: Tensor) -> bool:
    """In place of attention that stores its scores, which any of our kernels beats."""
    return query.is_cpu or has_tensor_cores(query)


def takes_our_gemm(
    like: Tensor, m: int, n: int, saves_launches: bool = False, only_adds: bool = False, path: str = GEMM
) -> bool:
    """For one launch with n outputs in all, on an input with the dtype and device of `like`.

    `only_adds` says that a residual is all of the epilogue: in a whole model cuBLAS is then 3% faster.
    """
    if not like.is_cuda:
        return m >= MIN_CPU_M
    if m <= MAX_GEMV_M:
        return has_tensor_cores(like)
    least_m, least_outputs = (
        (MIN_JOINT_M, MIN_JOINT_OUTPUTS) if saves_launches else (MIN_GEMM_M, MIN_GEMM_OUTPUTS)
    )
    is_faster = m >= least_m and m * n >= least_outputs and not only_adds
    if m < MIN_JOINT_M and paths.major(like.device) == paths.HOPPER:
        is_faster = m <= MAX_SPLIT_K_M or saves_launches
    if not is_faster and (torch.compiler.is_compiling() or not _IS_SHORT_STEP.get()):
        return False
    return paths.gpu_takes(path, like.device) and has_tensor_cores(like)


def takes_our_lora(like: Tensor) -> bool:
    """Whether our 16-bit GEMM, where it is taken, has a form with adapters. tcgen05 has none."""
    return not like.is_cuda or (paths.major(like.device) != paths.BLACKWELL and not arch.forced)


def trains_our_lora(x: Tensor) -> bool:
    """Only Hopper's GEMM can round as PEFT does. At sizes that cuBLAS wins, launches count more."""
    if not x.is_cuda:
        return math.prod(x.shape[:-1]) >= MIN_CPU_M
    gpu = x.device
    is_able = paths.major(gpu) == paths.HOPPER and not arch.forced and x.dtype is not torch.float32
    return is_able and paths.gpu_takes(GEMM, gpu)


def rounds_as_stock() -> bool:
    """Whether a kernel rounds between the steps that it fuses. Or a training run drifts from stock's."""
    return torch.is_grad_enabled()


def reads_8_bit_weights(m: int) -> bool:
    """Whether GEMV, which reads them once for each 16 rows, is faster than widening them first."""
    return m <= 4 * MAX_GEMV_M


def takes_8_bits(name: str, like: Tensor, m: int, n: int, layers: int = 1) -> bool:
    """For a GEMM of a model that was given the format of this name."""
    if torch.is_grad_enabled() or like.dtype == torch.float32:
        return False
    if like.is_cuda and (m < MIN_GEMM_M or (name == "fp8" and paths.major(like.device) != paths.HOPPER)):
        return False
    return takes_our_gemm(like, m, n, layers > 1, path=GEMM if name == "fp8" else name)


def takes_int8_attention(query: Tensor, key: Tensor, causal: bool) -> bool:
    """For a model that was given that precision."""
    if torch.is_grad_enabled() or query.dtype == torch.float32:
        return False
    mean_keys_seen = key.shape[1] - (query.shape[1] // 2 if causal else 0)
    is_long = query.shape[1] >= MIN_INT8_QUERIES and mean_keys_seen >= MIN_INT8_KEYS
    return is_long and paths.takes("int8", query.device) and (query.is_cpu or has_tensor_cores(query))


def waits_for_python(x: Tensor, in_8_bits: bool, are_wrapped: Callable[[], bool]) -> bool:
    """Whether transformer blocks take less time on x than their launches take.

    Layers with adapters or stored weights take twice as long to launch.
    """
    if x.numel() * x.shape[-1] > MAX_REPLAYED_WORK or x.dtype == torch.float32:
        return False
    are_ours = all(paths.takes(each, x.device) for each in (GEMM, "attention"))
    return are_ours and (in_8_bits or (takes_our_lora(x) and are_wrapped()))


@contextlib.contextmanager
def short_step() -> Iterator[None]:
    """GEMMs of any size are ours: a graph holds only our kernels, and saves more than they lose."""
    token = _IS_SHORT_STEP.set(True)
    try:
        yield
    finally:
        _IS_SHORT_STEP.reset(token)


def is_qr_faster_in_pytorch(a: Tensor) -> bool:
    *batch, rows, columns = a.shape
    if paths.major(a.device) == paths.HOPPER:
        is_too_tall = rows > MAX_HOPPER_ROWS or min(rows, columns) > MAX_HOPPER_REFLECTORS
    else:
        is_too_tall = rows > MAX_OTHER_ROWS
    return is_too_tall and math.prod(batch) < MIN_TALL_BATCH


def takes_our_qr(a: Tensor) -> bool:
    return paths.takes("qr", a.device) and not (
        a.is_cuda and not paths.is_forced("qr") and is_qr_faster_in_pytorch(a)
    )


def format_skip_reason(name: str, gpu: torch.device) -> str | None:
    """Why the 8-bit format of this name cannot run on this GPU."""
    if name == "int8":
        return None if paths.takes(name, gpu) else "it is off on this GPU, unless it wins in paths=selftest()"
    if paths.major(gpu) != paths.HOPPER:
        return "it needs a Hopper GPU (int8=True does not)"
    if name in paths.failed(gpu):
        return "it FAILED in selftest()"
    return None if paths.takes(GEMM, gpu) else f"it needs the {GEMM} path, which selftest() switched off"


def skip_reason(gpu: torch.device) -> str | None:
    """Why no patch may run on this GPU: every family uses kernels that have no switch."""
    failed = [path for path in paths.failed(gpu) if path != "fp8"]
    return f"{', '.join(failed)} FAILED in selftest() on {gpu}" if failed else None
