#include "gemm/launchers.h"
#include "gemm/wgmma_kernel.cuh"

namespace ltx::gemm {

Status launch_sm90(const DecodeParams& p, const Plan& plan, const DeviceFacts& device, Stream stream) {
  return launch_planned_wgmma<Params>(p, plan, device, stream);
}

}  // namespace ltx::gemm
