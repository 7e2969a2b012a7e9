// Also the kernel of every later arch but Hopper.
#include "attention/launchers.h"
#include "attention/neighborhood/mma_kernel.cuh"

namespace ltx::attention {

Status launch_sm80_neighborhood(const NeighborhoodParams& p, const DeviceFacts&, Stream stream) {
  return dispatch_half_dtype(
      p.dtype, [&](auto element) { return launch_mma_neighborhood<decltype(element)>(p, stream); });
}

}  // namespace ltx::attention
