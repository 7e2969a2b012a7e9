#include "gemm/launchers.h"
#include "gemm/tcgen05_kernel.cuh"

namespace ltx::gemm {

Status launch_sm100(const DecodeParams& p, const Plan& plan, const DeviceFacts& device, Stream stream) {
  return dispatch_half_dtype(p.dtype, [&](auto element) {
    return launch_tcgen05<decltype(element)>(p, plan.tile_m, device, stream);
  });
}

}  // namespace ltx::gemm
