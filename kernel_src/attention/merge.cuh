// Joins attention over disjoint sets of keys, in a fixed order.
#pragma once

#include "attention/softmax.cuh"
#include "attention/tiles.h"
#include "host/launch.cuh"
#include "ptx/grid_dependency.cuh"

namespace ltx::attention {
// Each arch's source needs kernels of its own, under its own symbols.
namespace {

// A row's softmax over some of its keys. A log-sum-exp in their place would lose the total beside a huge
// reference.
struct alignas(8) PartialSum {
  float reference, total;

  __device__ __forceinline__ float weight(float largest_reference) const {
    return total * ptx::exp2(reference - largest_reference);
  }
};

// The workspace holds every split's normalised output, then every split's sum.
__device__ __forceinline__ PartialSum* split_sums(const Params& p, int splits) {
  return reinterpret_cast<PartialSum*>(p.workspace +
                                       int64_t{p.batch} * p.queries * p.heads * splits * p.head_size);
}

// A block for each row of the output, a thread for each column.
template <class T>
__global__ __launch_bounds__(kMaxHeadSize) void merge_splits(const __grid_constant__ Params p,
                                                             const int splits) {
  constexpr int kSplitsPerLane = kMaxSplits / kWarpSize;
  constexpr int kAtOnce = 16;
  const int64_t row = blockIdx.x;
  const int lane = threadIdx.x % kWarpSize;
  const float* own =
      p.workspace + row * splits * p.head_size + min(static_cast<int>(threadIdx.x), p.head_size - 1);
  ptx::release_next_grid();
  ptx::wait_for_prior_grid();

  PartialSum sums[kSplitsPerLane];
  float weights[kSplitsPerLane], partials[kAtOnce];
  const auto load_partials = [&](int first) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      partials[i] = first + i < splits ? own[(first + i) * p.head_size] : 0.0f;
  };
#pragma unroll
  for (int i = 0; i < kSplitsPerLane; ++i) {
    const int split = lane + i * kWarpSize;
    sums[i] = split < splits ? split_sums(p, splits)[row * splits + split] : PartialSum{-FLT_MAX, 0.0f};
  }
  load_partials(0);

  float largest = -FLT_MAX, total = 0.0f, merged = 0.0f;
#pragma unroll
  for (const PartialSum& sum : sums) largest = fmaxf(largest, sum.reference);
  largest = warp_max(largest);
#pragma unroll
  for (int i = 0; i < kSplitsPerLane; ++i) total += weights[i] = sums[i].weight(largest);
  total = warp_sum(total);
#pragma unroll
  for (int first = 0; first < kMaxSplits; first += kAtOnce) {
    if (first >= splits) break;
    if (first > 0) load_partials(first);
#pragma unroll
    for (int split = first; split < first + kAtOnce; ++split) {
      merged = fmaf(partials[split - first],
                    __shfl_sync(kFullWarp, weights[split / kWarpSize], split % kWarpSize), merged);
    }
  }

  if (threadIdx.x < p.head_size)
    static_cast<T*>(p.out)[row * p.head_size + threadIdx.x] = static_cast<T>(merged * inverse_or_zero(total));
  if (threadIdx.x == 0 && p.lse) {
    const uint32_t token = blockIdx.x / p.heads;
    write_lse(p, token / p.queries, blockIdx.x % p.heads, token % p.queries, {p, p.mask.data != nullptr},
              largest, total);
  }
}

}  // namespace
}  // namespace ltx::attention
