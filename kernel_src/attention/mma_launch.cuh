#pragma once

#include "attention/decode_kernel.cuh"
#include "attention/launchers.h"
#include "attention/mma_kernel.cuh"

namespace ltx::attention {
namespace {

template <class T, bool kTuring>
Status launch_mma_or_decode(const Params& p, const Plan& plan, const DeviceFacts& device, Stream stream) {
  return dispatch_head_dim(plan.padded_head_dim, [&](auto size) {
    constexpr int D = decltype(size)::value;
    if (plan.kernel == Kernel::kDecode)
      return launch_decode<T, DecodeTiles<D, kTuring>>(p, plan.splits, stream);
    return changes_scores(p) ? launch_mma<T, MaskedMmaTiles<D>, true>(p, device, stream)
                             : launch_mma<T, MmaTiles<D>, false>(p, device, stream);
  });
}

}  // namespace
}  // namespace ltx::attention
