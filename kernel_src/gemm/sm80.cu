// Also the fallback on every later arch.
#include "gemm/gemv_kernel.cuh"
#include "gemm/launchers.h"
#include "gemm/mma_kernel.cuh"

namespace ltx::gemm {

Status launch_sm80(const DecodeParams& p, const Plan& plan, const DeviceFacts& device, Stream stream) {
  return dispatch_half_dtype(p.dtype, [&](auto element) {
    using T = decltype(element);
    return plan.kernel == Kernel::kGemv ? launch_gemv<T, GemvTiles>(p, device, stream)
                                        : launch_planned_mma<T, Params>(p, plan, stream);
  });
}

Status launch_sm80_int8(const Int8Params& p, const Plan& plan, const DeviceFacts&, Stream stream) {
  return dispatch_half_dtype(
      p.dtype, [&](auto element) { return launch_planned_mma<decltype(element)>(p, plan, stream); });
}

}  // namespace ltx::gemm
