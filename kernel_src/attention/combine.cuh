// Combines the splits of split-KV attention, in a fixed order.
#pragma once

#include "attention/softmax.cuh"
#include "attention/tiles.h"
#include "host/launch.cuh"
#include "ptx/pdl.cuh"

namespace ltx::attention {
// Each arch's source needs kernels of its own, under its own symbols.
namespace {

// A row's softmax over some of its keys. A log-sum-exp in their place would lose row_sum beside a huge
// row_max.
struct alignas(8) SoftmaxStats {
  float row_max, row_sum;

  __device__ __forceinline__ float weight(float combined_max) const {
    return row_sum * ptx::exp2(row_max - combined_max);
  }
};

// The workspace holds every split's normalised output, then every split's SoftmaxStats.
__device__ __forceinline__ SoftmaxStats* split_stats(const Params& p, int splits) {
  return reinterpret_cast<SoftmaxStats*>(p.workspace +
                                         int64_t{p.batch} * p.seqlen_q * p.heads * splits * p.head_dim);
}

// A block for each row of the output, a thread for each column.
template <class T>
__global__ __launch_bounds__(kMaxHeadDim) void combine_splits(const __grid_constant__ Params p,
                                                              const int splits) {
  constexpr int kSplitsPerLane = kMaxSplits / kWarpSize;
  constexpr int kAtOnce = 16;
  const int64_t row = blockIdx.x;
  const int lane = threadIdx.x % kWarpSize;
  const float* own =
      p.workspace + row * splits * p.head_dim + min(static_cast<int>(threadIdx.x), p.head_dim - 1);
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();

  SoftmaxStats stats[kSplitsPerLane];
  float weights[kSplitsPerLane], partials[kAtOnce];
  const auto load_partials = [&](int first) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) partials[i] = first + i < splits ? own[(first + i) * p.head_dim] : 0.0f;
  };
#pragma unroll
  for (int i = 0; i < kSplitsPerLane; ++i) {
    const int split = lane + i * kWarpSize;
    stats[i] = split < splits ? split_stats(p, splits)[row * splits + split] : SoftmaxStats{-FLT_MAX, 0.0f};
  }
  load_partials(0);

  float row_max = -FLT_MAX, row_sum = 0.0f, combined = 0.0f;
#pragma unroll
  for (const SoftmaxStats& each : stats) row_max = fmaxf(row_max, each.row_max);
  row_max = warp_max(row_max);
#pragma unroll
  for (int i = 0; i < kSplitsPerLane; ++i) row_sum += weights[i] = stats[i].weight(row_max);
  row_sum = warp_sum(row_sum);
#pragma unroll
  for (int first = 0; first < kMaxSplits; first += kAtOnce) {
    if (first >= splits) break;
    if (first > 0) load_partials(first);
#pragma unroll
    for (int split = first; split < first + kAtOnce; ++split) {
      combined = fmaf(partials[split - first],
                      __shfl_sync(kFullWarp, weights[split / kWarpSize], split % kWarpSize), combined);
    }
  }

  if (threadIdx.x < p.head_dim)
    static_cast<T*>(p.out)[row * p.head_dim + threadIdx.x] =
        static_cast<T>(combined * inverse_or_zero(row_sum));
  if (threadIdx.x == 0 && p.lse) {
    const uint32_t token = blockIdx.x / p.heads;
    write_lse(p, token / p.seqlen_q, blockIdx.x % p.heads, token % p.seqlen_q, {p, p.mask.data != nullptr},
              row_max, row_sum);
  }
}

}  // namespace
}  // namespace ltx::attention
