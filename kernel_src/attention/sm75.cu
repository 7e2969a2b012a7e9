// Built for sm_75 alone, with PTX: forced on a newer card, this is still Turing's code.
#include "attention/mma_launch.cuh"

namespace ltx::attention {

Status launch_sm75(const Params& p, const Plan& plan, const DeviceFacts& device, Stream stream) {
  return launch_mma_or_decode<__half, true>(p, plan, device, stream);
}

}  // namespace ltx::attention
