// The scale of an e4m3 output, for attention that hides no key.
//
// A token needs one scale, but its heads are spread over many blocks. They can all use the largest magnitude
// among the sample's values, because every output is an average of values. The scale is a power of two, so
// that what other tokens hold changes no rounding, until an output is 14,000 times smaller than that peak.
#pragma once

#include "attention/api.h"
#include "attention/tiles.h"
#include "device/fp8.cuh"
#include "device/integer.cuh"
#include "device/reduce.cuh"
#include "host/launch.cuh"
#include "ptx/grid_dependency.cuh"

namespace ltx::attention {

constexpr int kPeakThreads = 512;

// A block takes every kPeakParts-th token of a sample, and leaves its peak in the workspace.
template <class T>
__global__ __launch_bounds__(kPeakThreads) void find_peaks(const __grid_constant__ Params p,
                                                           const Divisor<uint32_t> head_vectors,
                                                           const Divisor<uint32_t> heads) {
  constexpr int N = kVectorLanes<T>;
  constexpr int kLoadsInFlight = 6;
  const int sample = blockIdx.x / kPeakParts, part = blockIdx.x % kPeakParts;
  const uint32_t vectors = (p.keys - part + kPeakParts - 1) / kPeakParts * heads.value * head_vectors.value;
  const T* values = static_cast<const T*>(p.v.data) + sample * p.v.sample_stride + part * p.v.token_stride;
  ptx::release_next_grid();
  ptx::wait_for_prior_grid();

  float peak = 0.0f;
#pragma unroll 1
  for (uint32_t first = threadIdx.x; first < vectors; first += kLoadsInFlight * kPeakThreads) {
    Packed<T, N> loaded[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const auto [row, vector] = divide(min(first + i * kPeakThreads, vectors - 1), head_vectors);
      const auto [token, head] = divide(row, heads);
      loaded[i] =
          load<T, N>(values + token * kPeakParts * p.v.token_stride + head * p.v.head_stride + N * vector);
    }
#pragma unroll
    for (const Packed<T, N>& each : loaded) peak = fmaxf(peak, largest_magnitude(each.floats()));
  }
  peak = row_reduce<0, Larger>(peak);
  if (threadIdx.x == 0) p.workspace[blockIdx.x] = peak;
}

template <class T>
Status launch_find_peaks(const Params& p, Stream stream) {
  return launch<find_peaks<T>>({dim3(p.batch * kPeakParts), dim3(kPeakThreads)}, stream, p,
                               Divisor<uint32_t>(p.head_size / kVectorLanes<T>),
                               Divisor<uint32_t>(p.kv_heads));
}

// By one warp.
__device__ __forceinline__ float output_scale(const Params& p, int sample) {
  static_assert(kPeakParts == 4 * kWarpSize);
  constexpr uint32_t kFraction = 0x7fffff;
  const auto peaks = load<float, 4>(p.workspace + sample * kPeakParts + 4 * (threadIdx.x % kWarpSize));
  const float least = fp8_scale(warp_max(largest_magnitude(peaks.floats())));
  return __uint_as_float((__float_as_uint(least) + kFraction) & ~kFraction);
}

}  // namespace ltx::attention
