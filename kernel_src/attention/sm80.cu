// Also the fallback on every later arch.
#include "attention/mma_launch.cuh"

namespace ltx::attention {

Status launch_sm80(const Params& p, const Plan& plan, const DeviceFacts& device, Stream stream) {
  return dispatch_half_dtype(p.dtype, [&](auto element) {
    return launch_mma_or_decode<decltype(element), false>(p, plan, device, stream);
  });
}

}  // namespace ltx::attention
