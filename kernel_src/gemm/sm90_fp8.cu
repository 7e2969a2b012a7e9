#include "gemm/wgmma_kernel.cuh"

namespace ltx::gemm {
namespace {

constexpr int kReachThreads = 1024;

// One block.
template <class T>
__global__ __launch_bounds__(kReachThreads) void find_reach(const __grid_constant__ Fp8Params p) {
  ptx::release_next_grid();
  ptx::wait_for_prior_grid();
  float norm = 0.0f, bias = 0.0f;
#pragma unroll 8
  for (int feature = threadIdx.x; feature < p.projections[0].features; feature += kReachThreads) {
    norm = fmaxf(norm, p.weight_norms[feature]);
    bias = fmaxf(bias, fabsf(bias_of<T>(p.projections[0], feature)));
  }
  norm = row_reduce<0, Larger>(norm);
  bias = row_reduce<1, Larger>(bias);
  if (threadIdx.x == 0) p.reach[0] = norm, p.reach[1] = bias;
}

}  // namespace

Status linear_fp8(const Fp8Params& p, const Plan& plan, const DeviceFacts& device, Stream stream) {
  if (plan.kernel != Kernel::kWgmma) return {"FP8 needs a Hopper GPU"};
  if (has_fp8_output(p)) {
    const Status status = dispatch_half_dtype(p.dtype, [&](auto element) {
      return launch<find_reach<decltype(element)>>({dim3(1), dim3(kReachThreads)}, stream, p);
    });
    if (!status.ok()) return status;
  }
  return launch_planned_wgmma(p, plan, device, stream);
}

}  // namespace ltx::gemm
