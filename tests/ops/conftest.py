import pytest
import torch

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
