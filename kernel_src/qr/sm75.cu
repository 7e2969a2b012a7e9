// Updates on the CUDA cores, in 64 KB of shared memory.
#include "qr/strip_kernel.cuh"
#include "qr/tall_update.cuh"

namespace ltx::qr {

Status launch_strips_sm75(const Params& params, const StripLaunch& work, Stream stream) {
  return launch_strips<75, Tuning::kSmallSlots, Tuning::kMediumSlots>(params, work, stream);
}

Status launch_tall_update_sm75(const Params& params, const TallUpdate& work, Stream stream) {
  return launch_tall_update<75>(params, work, stream);
}

}  // namespace ltx::qr
