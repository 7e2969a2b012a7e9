from types import SimpleNamespace

import pytest
import torch

from tests.gpu_checks import is_hopper, require_tensor_cores

# name: (forced arch, dtype, device)
PATHS = {
    "cpu": (0, torch.bfloat16, "cpu"),
    "cpu-fp32": (0, torch.float32, "cpu"),
    "bf16": (0, torch.bfloat16, "cuda"),
    "fp16": (0, torch.float16, "cuda"),
    "fp32": (0, torch.float32, "cuda"),
    "sm100-bf16": (100, torch.bfloat16, "cuda"),
    "sm100-fp16": (100, torch.float16, "cuda"),
    "sm80-bf16": (80, torch.bfloat16, "cuda"),
    "sm80-fp16": (80, torch.float16, "cuda"),
    "sm75-fp16": (75, torch.float16, "cuda"),
    "sm75-bf16": (75, torch.bfloat16, "cuda"),
}


@pytest.fixture(
    params=[pytest.param(name, marks=[pytest.mark.gpu] * ("cuda" in PATHS[name])) for name in PATHS]
)
def path(request, k):
    """Forces each kernel of attention and the GEMMs in turn, and gives its (dtype, device)."""
    arch, dtype, device = PATHS[request.param]
    if arch == 100 and torch.cuda.get_device_capability() != (10, 0):
        pytest.skip("needs a GPU of compute capability 10.0")
    switched_on = ("attention", "product") if arch == 100 else ()
    with k.dispatch.arch.force(arch), k.dispatch.paths.force(*switched_on):
        yield dtype, device


# name: (forced arch, dtype, device). sm_86 has a GEMM tile of its own.
TENSOR_CORES = {
    **{name: PATHS[name] for name in ("cpu", "bf16", "fp16", "sm80-bf16", "sm75-fp16")},
    "sm86-fp16": (86, torch.float16, "cuda"),
}


@pytest.fixture(
    params=[
        pytest.param(name, marks=[pytest.mark.gpu] * ("cuda" in each)) for name, each in TENSOR_CORES.items()
    ]
)
def tensor_cores(request, k):
    """As `path`, for what only the wgmma and mma.sync kernels do. The reference has Hopper's e4m3."""
    arch, dtype, device = TENSOR_CORES[request.param]
    require_tensor_cores(device, dtype)
    with k.dispatch.arch.force(arch):
        yield SimpleNamespace(
            dtype=dtype, device=device, has_e4m3=device == "cpu" or (not arch and is_hopper())
        )
