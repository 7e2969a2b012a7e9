#include "gemm/launchers.h"

namespace ltx::gemm {

Status linear(const StepParams& params, const Plan& plan, const DeviceFacts& device, Stream stream) {
  if (plan.kernel != Kernel::kGemv && (params.norm.weight || params.append.head_size)) {
    return {"a step of decoding needs the matrix-vector kernel"};
  }
  Launcher* launcher = plan.turing ? launch_sm75 : launch_sm80;
  if (plan.kernel == Kernel::kPlain) launcher = launch_plain;
  if (plan.kernel == Kernel::kWgmma) launcher = launch_sm90;
  return launcher ? launcher(params, plan, device, stream) : Status{kMissingArch};
}

}  // namespace ltx::gemm
