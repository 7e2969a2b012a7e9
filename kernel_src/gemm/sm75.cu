// Built for sm_75 alone, with PTX: forced on a newer card, this is still Turing's code.
#include "gemm/gemv_kernel.cuh"
#include "gemm/launchers.h"
#include "gemm/mma_kernel.cuh"

namespace ltx::gemm {

Status launch_sm75(const DecodeParams& p, const Plan& plan, const DeviceFacts& device, Stream stream) {
  return plan.kernel == Kernel::kGemv ? launch_gemv<__half, GemvTiles>(p, device, stream)
                                      : launch_mma<__half, TuringMmaTiles, Params>(p, stream);
}

Status launch_sm75_int8(const Int8Params& p, const Plan&, const DeviceFacts&, Stream stream) {
  return launch_mma<__half, TuringMmaTiles>(p, stream);
}

}  // namespace ltx::gemm
