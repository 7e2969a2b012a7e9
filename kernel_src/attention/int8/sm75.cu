// Built for sm_75 alone, with PTX: forced on a newer card, this is still Turing's code.
#include "attention/int8/mma_kernel.cuh"
#include "attention/launchers.h"

namespace ltx::attention {

Status launch_sm75_int8(const Int8Params& p, const DeviceFacts& device, Stream stream) {
  return launch_int8_mma<__half>(p, device, stream);
}

}  // namespace ltx::attention
