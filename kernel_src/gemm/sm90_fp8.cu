#include "gemm/wgmma_kernel.cuh"

namespace ltx::gemm {

Status linear_fp8(const Fp8Params& p, const Plan& plan, const DeviceFacts& device, Stream stream) {
  if (plan.kernel != Kernel::kWgmma) return {"FP8 needs a Hopper GPU"};
  return launch_planned_wgmma(p, plan, device, stream);
}

}  // namespace ltx::gemm
