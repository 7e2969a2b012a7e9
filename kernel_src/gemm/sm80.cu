// Also the fallback on every later arch.
#include "gemm/launchers.h"
#include "gemm/mma_kernel.cuh"

namespace ltx::gemm {

Status launch_sm80(const Params& p, const Plan&, const DeviceFacts&, Stream stream) {
  return dispatch_half_dtype(p.dtype, [&](auto element) { return launch_mma<decltype(element)>(p, stream); });
}

}  // namespace ltx::gemm
