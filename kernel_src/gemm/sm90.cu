#include "gemm/launchers.h"
#include "gemm/wgmma_kernel.cuh"

namespace ltx::gemm {

Status launch_sm90(const Params& p, const Plan& plan, const DeviceFacts& device, Stream stream) {
  return dispatch_half_dtype(p.dtype, [&](auto element) {
    using T = decltype(element);
    Status status{"the plan's tile is not compiled"};
    for_each_wgmma_tiles([&](auto tiles) {
      if (tiles.kTokens == plan.tile_tokens) status = launch_wgmma<T, decltype(tiles)>(p, device, stream);
    });
    return status;
  });
}

}  // namespace ltx::gemm
