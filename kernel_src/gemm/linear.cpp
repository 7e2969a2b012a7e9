#include "gemm/launchers.h"

namespace ltx::gemm {

constexpr char kTrainsOnHopper[] = "training adapters needs Hopper's GEMM";

Status linear(const DecodeParams& params, const Plan& plan, const DeviceFacts& device, Stream stream) {
  if (plan.kernel != Kernel::kGemv && (params.has_8_bit_weights() || params.appends_in_gemv())) {
    return {"a decode step needs the GEMV kernel"};
  }
  if (plan.kernel == Kernel::kSimt && params.lora) return {"adapters need tensor cores, and aligned rows"};
  if (params.lora.rounds_first && plan.kernel != Kernel::kWgmma) return {kTrainsOnHopper};
  auto* launcher = plan.turing ? launch_sm75 : launch_sm80;
  if (plan.kernel == Kernel::kSimt) launcher = launch_simt;
  if (plan.kernel == Kernel::kWgmma) launcher = launch_sm90;
  if (plan.kernel == Kernel::kSplitK) launcher = launch_sm90_split;
  // A CUDA release before 12.8 cannot build it, and the mma kernel takes the same arguments.
  if (plan.kernel == Kernel::kTcgen05 && launch_sm100) launcher = launch_sm100;
  const Status status = launcher ? launcher(params, plan, device, stream) : Status{kMissingArch};
  return status.ok() && params.append.head_dim && !params.appends_in_gemv() ? launch_append(params, stream)
                                                                            : status;
}

Status linear(const Int8Params& params, const Plan& plan, const DeviceFacts& device, Stream stream) {
  if (plan.kernel == Kernel::kSimt) return {"INT8 needs tensor cores for the output's dtype"};
  auto* launcher = plan.turing ? launch_sm75_int8 : launch_sm80_int8;
  if (plan.kernel == Kernel::kWgmma) launcher = launch_sm90_int8;
  return launcher ? launcher(params, plan, device, stream) : Status{kMissingArch};
}

Status linear(const Fp8Params& params, const Plan& plan, const DeviceFacts& device, Stream stream) {
  if (plan.kernel != Kernel::kWgmma) return {"FP8 needs a Hopper GPU"};
  return launch_sm90_fp8 ? launch_sm90_fp8(params, plan, device, stream) : Status{kMissingArch};
}

Status linear(const DgradParams& params, const Plan& plan, const DeviceFacts& device, Stream stream) {
  if (plan.kernel != Kernel::kWgmma) return {kTrainsOnHopper};
  return launch_sm90_dgrad ? launch_sm90_dgrad(params, plan, device, stream) : Status{kMissingArch};
}

Status linear(const ThinParams& params, const Plan& plan, const DeviceFacts& device, Stream stream) {
  if (plan.kernel != Kernel::kSplitK) return {kTrainsOnHopper};
  return launch_sm90_thin ? launch_sm90_thin(params, plan, device, stream) : Status{kMissingArch};
}

}  // namespace ltx::gemm
