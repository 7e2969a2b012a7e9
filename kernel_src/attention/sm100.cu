#include "attention/launchers.h"
#include "attention/tcgen05_kernel.cuh"

namespace ltx::attention {

Status launch_sm100(const Params& p, const Plan& plan, const DeviceFacts& device, Stream stream) {
  return dispatch_half_dtype(p.dtype, [&](auto element) {
    using T = decltype(element);
    return plan.padded_head_dim == 64 ? launch_tcgen05<T, Tcgen05Tiles<64>>(p, device, stream)
                                      : launch_tcgen05<T, Tcgen05Tiles<128>>(p, device, stream);
  });
}

}  // namespace ltx::attention
