#include "gemm/launchers.h"

namespace ltx::gemm {

Status linear(const DecodeParams& params, const Plan& plan, const DeviceFacts& device, Stream stream) {
  if (plan.kernel != Kernel::kGemv && (params.norm.weight || params.append.head_dim)) {
    return {"a decode step needs the GEMV kernel"};
  }
  if (plan.kernel != Kernel::kWgmma && params.lora) return {"adapters need Hopper's GEMM"};
  Launcher* launcher = plan.turing ? launch_sm75 : launch_sm80;
  if (plan.kernel == Kernel::kSimt) launcher = launch_simt;
  if (plan.kernel == Kernel::kWgmma) launcher = launch_sm90;
  // A CUDA release before 12.8 cannot build it, and the mma kernel takes the same arguments.
  if (plan.kernel == Kernel::kTcgen05 && launch_sm100) launcher = launch_sm100;
  return launcher ? launcher(params, plan, device, stream) : Status{kMissingArch};
}

}  // namespace ltx::gemm
