#include "attention/int8/wgmma_kernel.cuh"
#include "attention/launchers.h"

namespace ltx::attention {

Status launch_sm90_int8(const Int8Params& p, const DeviceFacts& device, Stream stream) {
  return dispatch_half_dtype(p.dtype, [&](auto element) {
    return dispatch_int8_head_dim(p.head_dim, [&](auto size) {
      return launch_int8_wgmma<decltype(element), Int8WgmmaTiles<decltype(size)::value>>(p, device, stream);
    });
  });
}

}  // namespace ltx::attention
