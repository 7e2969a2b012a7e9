#include "gemm/launchers.h"
#include "gemm/thin_kernel.cuh"

namespace ltx::gemm {

Status launch_sm90_thin(const ThinParams& p, const Plan& plan, const DeviceFacts&, Stream stream) {
  return dispatch_half_dtype(p.dtype, [&](auto element) {
    return dispatch_bool(p.has_transposed_wides, [&](auto transposed) {
      return launch_thin<decltype(element), decltype(transposed)::value>(p, plan.splits, stream);
    });
  });
}

}  // namespace ltx::gemm
