"""A project of a few lines with the real one's shape, so that the build's tests take seconds."""

FILES = {
    "build.toml": """
[general]
name = "toy-kernels"
version = 1
edition = 6
license = "Apache-2.0"
backends = ["cpu", "cuda"]

[general.hub]
repo-id = "org/toy-kernels"

[torch]
src = ["torch-ext/torch_binding.cpp"]
include = ["kernel_src"]

[torch.stable-abi]
cpu = "2.10"
cuda = "2.10"

[kernel.plan]
language = "cpp-cpu"
depends = []
include = ["kernel_src"]
src = ["kernel_src/plan.cpp", "kernel_src/api.h", "kernel_src/tile.h"]

[kernel.portable]
language = "cpp-cuda"
depends = []
include = ["kernel_src"]
cuda-capabilities = ["7.5", "8.0", "9.0+PTX"]
src = ["kernel_src/plan.cpp", "kernel_src/fill.cu", "kernel_src/device.cuh"]

[kernel.hopper]
language = "cpp-cuda"
depends = []
cuda-capabilities = ["9.0a"]
src = ["kernel_src/sm90.cu"]
""",
    "kernel_src/tile.h": "constexpr int kTile = 64;\n",
    "kernel_src/api.h": """
int tile_size();
__attribute__((weak)) void launch_sm90();
""",
    "kernel_src/plan.cpp": """
#include "api.h"
#include "tile.h"
int tile_size() { return kTile; }
""",
    "kernel_src/device.cuh": "constexpr float kFill = 1.0f;\n",
    "kernel_src/fill.cu": """
#if __CUDA_ARCH__ >= 750
#include "device.cuh"
#endif
__global__ void fill(float* out) {
#ifdef __CUDA_ARCH__
  *out = kFill;
#endif
}
void launch_fill(float* out) { fill<<<1, 1>>>(out); }
""",
    "kernel_src/sm90.cu": """
__global__ void fence() { asm volatile("wgmma.fence.sync.aligned;"); }
void launch_sm90() { fence<<<1, 128>>>(); }
""",
    "torch-ext/torch_binding.cpp": """
#include <torch/csrc/stable/library.h>

#include "api.h"
#include "registration.h"

int64_t tile() { return tile_size(); }
bool has_sm90() { return launch_sm90 != nullptr; }

STABLE_TORCH_LIBRARY_EXPAND(TORCH_EXTENSION_NAME, library) {
  library.def("tile() -> int");
  library.def("has_sm90() -> bool");
}
STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CompositeExplicitAutograd, library) {
  library.impl("tile", TORCH_BOX(&tile));
  library.impl("has_sm90", TORCH_BOX(&has_sm90));
}
REGISTER_EXTENSION(TORCH_EXTENSION_NAME)
""",
    "torch-ext/toy_kernels/__init__.py": "from ._ops import add_op_namespace_prefix, ops\n",
    "torch-ext/toy_kernels/nested/extra.py": "VALUE = 1\n",
}
