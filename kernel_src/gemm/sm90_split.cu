#include "gemm/launchers.h"
#include "gemm/split_kernel.cuh"

namespace ltx::gemm {

Status launch_sm90_split(const DecodeParams& p, const Plan& plan, const DeviceFacts&, Stream stream) {
  return dispatch_half_dtype(p.dtype, [&](auto element) {
    Status status{"the plan's tile is not compiled"};
    for_each_split_tiles([&](auto tiles) {
      if (tiles.kTileM == plan.tile_m)
        status = launch_split<decltype(element), decltype(tiles)>(p, plan.splits, stream);
    });
    return status;
  });
}

}  // namespace ltx::gemm
