// A block whose threads each hold one vector of channels of a few pixels.
#pragma once

#include "conv/video.cuh"

namespace ltx::conv {

constexpr int kMaxThreads = kMaxChannels / kVectorLanes<float>;
constexpr int kResidentThreads = 1024;  // of an SM: fewer keep too few bytes in flight
constexpr int kPixels = 4;  // of a thread: they share its parameters, and their loads are in flight together

// Each reduction needs a slot of its own.
template <int kCount>
__device__ __forceinline__ void wide_row_sums(float (&values)[kPixels]) {
  if constexpr (kCount > 1) wide_row_sums<kCount - 1>(values);
  values[kCount - 1] = row_sum<kCount>(values[kCount - 1]);
}

// The large tensors have few channels. There, the pixels' shuffles overlap instead of queueing.
__device__ __forceinline__ void row_sums(float (&values)[kPixels]) {
  if (blockDim.x > kWarpSize) return wide_row_sums<kPixels>(values);
#pragma unroll 1
  for (unsigned distance = blockDim.x / 2; distance > 0; distance /= 2) {
    for_each<kPixels>([&](int i) { values[i] += __shfl_xor_sync(kFullWarp, values[i], distance); });
  }
}

inline dim3 pixel_block(int64_t channels, Dtype dtype) {
  const int vectors = channels / vector_lanes(dtype);
  const int across = vectors <= kWarpSize ? 1 << ceil_log2(vectors) : round_up(vectors, kWarpSize);
  return dim3(across, std::max(1, kThreads / across));
}

}  // namespace ltx::conv
