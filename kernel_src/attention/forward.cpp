#include "attention/launchers.h"

namespace ltx::attention {

Status forward(const Params& params, const Plan& plan, const DeviceFacts& device, Stream stream) {
  Launcher* launcher = plan.turing ? launch_sm75 : launch_sm80;
  if (plan.kernel == Kernel::kSimt) launcher = launch_simt;
  if (plan.kernel == Kernel::kWgmma) launcher = launch_sm90;
  // A CUDA release before 12.8 cannot build it, and the mma kernel takes the same arguments.
  if (plan.kernel == Kernel::kTcgen05 && launch_sm100) launcher = launch_sm100;
  return launcher ? launcher(params, plan, device, stream) : Status{kMissingArch};
}

Status forward(const Params& params, const Int8Plan& plan, const DeviceFacts& device, Stream stream) {
  Int8Params p{params};
  lay_out(p, plan);
  Int8Launcher* launcher = plan.turing ? launch_sm75_int8 : launch_sm80_int8;
  if (plan.kernel == Kernel::kWgmma) launcher = launch_sm90_int8;
  return launcher ? launcher(p, device, stream) : Status{kMissingArch};
}

Status forward(const NeighborhoodParams& params, const DeviceFacts& device, Stream stream) {
  NeighborhoodLauncher* launcher = device.arch < 80 ? launch_sm75_neighborhood : launch_sm80_neighborhood;
  if (device.arch == 90) launcher = launch_sm90_neighborhood;
  if (!has_tensor_cores(device, params.dtype)) launcher = launch_simt_neighborhood;
  return launcher ? launcher(params, device, stream) : Status{kMissingArch};
}

Status backward(const BackwardParams& params, const DeviceFacts& device, Stream stream) {
  if (device.arch != 90) return {"the backward kernel needs a Hopper GPU"};
  return launch_sm90_backward ? launch_sm90_backward(params, device, stream) : Status{kMissingArch};
}

}  // namespace ltx::attention
