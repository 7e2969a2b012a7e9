// Built for sm_75 alone, with PTX: forced on a newer card, this is still Turing's code.
#include "attention/launchers.h"
#include "attention/neighborhood/mma_kernel.cuh"

namespace ltx::attention {

Status launch_sm75_neighborhood(const NeighborhoodParams& p, const DeviceFacts&, Stream stream) {
  return launch_mma_neighborhood<__half>(p, stream);
}

}  // namespace ltx::attention
