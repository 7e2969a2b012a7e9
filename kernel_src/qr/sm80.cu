// Updates on tensor cores, in 3xTF32. Built for every later arch too.
#include "qr/strip_kernel.cuh"
#include "qr/tall_update.cuh"

namespace ltx::qr {

Status launch_strips_sm80(const Params& params, const StripLaunch& work, Stream stream) {
  return launch_strips<80, Tuning::kSmallSlots, Tuning::kMediumSlots, Tuning::kLargeSlots>(params, work,
                                                                                           stream);
}

Status launch_tall_update_sm80(const Params& params, const TallUpdate& work, Stream stream) {
  return launch_tall_update<80>(params, work, stream);
}

}  // namespace ltx::qr
