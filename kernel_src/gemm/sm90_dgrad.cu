#include "gemm/launchers.h"
#include "gemm/wgmma_kernel.cuh"

namespace ltx::gemm {

Status launch_sm90_dgrad(const DgradParams& p, const Plan& plan, const DeviceFacts& device, Stream stream) {
  return launch_planned_wgmma(p, plan, device, stream);
}

}  // namespace ltx::gemm
