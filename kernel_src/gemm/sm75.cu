// Built for sm_75 alone, with PTX: forced on a newer card, this is still Turing's code.
#include "gemm/launchers.h"
#include "gemm/mma_kernel.cuh"

namespace ltx::gemm {

Status launch_sm75(const Params& p, const Plan&, const DeviceFacts&, Stream stream) {
  return launch_mma<__half>(p, stream);
}

}  // namespace ltx::gemm
