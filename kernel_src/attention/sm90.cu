#include "attention/launchers.h"
#include "attention/wgmma_kernel.cuh"

namespace ltx::attention {

Status launch_sm90(const Params& p, const Plan& plan, const DeviceFacts& device, Stream stream) {
  return dispatch_half_dtype(p.dtype, [&](auto element) {
    return dispatch_bool(p.mask.data, [&](auto key_bias) {
      using T = decltype(element);
      constexpr bool kKeyBias = decltype(key_bias)::value;
      return plan.padded_head_dim == 64 ? launch_wgmma<T, WgmmaTiles<64>, kKeyBias>(p, device, stream)
                                        : launch_wgmma<T, WgmmaTiles<128>, kKeyBias>(p, device, stream);
    });
  });
}

}  // namespace ltx::attention
