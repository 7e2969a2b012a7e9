// Also the fallback on every later arch.
#include "attention/int8/mma_kernel.cuh"
#include "attention/launchers.h"

namespace ltx::attention {

Status launch_sm80_int8(const Int8Params& p, const DeviceFacts& device, Stream stream) {
  return dispatch_half_dtype(
      p.dtype, [&](auto element) { return launch_int8_mma<decltype(element)>(p, device, stream); });
}

}  // namespace ltx::attention
