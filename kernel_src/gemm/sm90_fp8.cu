#include "gemm/wgmma_kernel.cuh"

namespace ltx::gemm {
namespace {

constexpr int kBoundsThreads = 1024;

// One block.
template <class T>
__global__ __launch_bounds__(kBoundsThreads) void find_bounds(const __grid_constant__ Fp8Params p) {
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  float norm = 0.0f, bias = 0.0f;
#pragma unroll 8
  for (int n_idx = threadIdx.x; n_idx < p.projections[0].n; n_idx += kBoundsThreads) {
    norm = fmaxf(norm, p.weight_norms[n_idx]);
    bias = fmaxf(bias, fabsf(bias_of<T>(p.projections[0], n_idx)));
  }
  norm = row_reduce<0, Max>(norm);
  bias = row_reduce<1, Max>(bias);
  if (threadIdx.x == 0) p.bounds[0] = norm, p.bounds[1] = bias;
}

}  // namespace

Status linear_fp8(const Fp8Params& p, const Plan& plan, const DeviceFacts& device, Stream stream) {
  if (plan.kernel != Kernel::kWgmma) return {"FP8 needs a Hopper GPU"};
  if (has_fp8_output(p)) {
    const Status status = dispatch_half_dtype(p.dtype, [&](auto element) {
      return launch<find_bounds<decltype(element)>>({dim3(1), dim3(kBoundsThreads)}, stream, p);
    });
    if (!status.ok()) return status;
  }
  return launch_planned_wgmma(p, plan, device, stream);
}

}  // namespace ltx::gemm
