#include "attention/backward/wgmma_kernel.cuh"
#include "attention/launchers.h"

namespace ltx::attention {

Status launch_sm90_backward(const BackwardParams& p, const DeviceFacts& device, Stream stream) {
  return dispatch_half_dtype(p.dtype, [&](auto element) {
    using T = decltype(element);
    return p.head_dim == 64 ? launch_backward<T, 64>(p, device, stream)
                            : launch_backward<T, 128>(p, device, stream);
  });
}

}  // namespace ltx::attention
