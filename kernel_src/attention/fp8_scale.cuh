// The scale of an e4m3 output, for attention that hides no key.
//
// A token needs one scale, but its heads are spread over many blocks. They can all use the largest magnitude
// (amax) among the sample's values, because every output is an average of values. The scale is a power of
// two, so that what other tokens hold changes no rounding, until an output is 14,000 times smaller than that
// amax.
#pragma once

#include "attention/api.h"
#include "attention/tiles.h"
#include "device/fp8.cuh"
#include "device/integer.cuh"
#include "device/reduce.cuh"
#include "host/launch.cuh"
#include "ptx/pdl.cuh"

namespace ltx::attention {

constexpr int kAmaxThreads = 512;

// A block takes every kAmaxBlocks-th token of a sample, and leaves its amax in the workspace.
template <class T>
__global__ __launch_bounds__(kAmaxThreads) void find_amax(const __grid_constant__ Params p,
                                                          const Divisor<uint32_t> head_vectors,
                                                          const Divisor<uint32_t> heads) {
  constexpr int N = kVectorLanes<T>;
  constexpr int kLoadsInFlight = 6;
  const int sample = blockIdx.x / kAmaxBlocks, part = blockIdx.x % kAmaxBlocks;
  const uint32_t vectors =
      (p.seqlen_k - part + kAmaxBlocks - 1) / kAmaxBlocks * heads.value * head_vectors.value;
  const T* values = static_cast<const T*>(p.v.data) + sample * p.v.batch_stride + part * p.v.token_stride;
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();

  float largest = 0.0f;
#pragma unroll 1
  for (uint32_t first = threadIdx.x; first < vectors; first += kLoadsInFlight * kAmaxThreads) {
    Packed<T, N> loaded[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const auto [row, vector] = divide(min(first + i * kAmaxThreads, vectors - 1), head_vectors);
      const auto [token, head] = divide(row, heads);
      loaded[i] =
          load<T, N>(values + token * kAmaxBlocks * p.v.token_stride + head * p.v.head_stride + N * vector);
    }
#pragma unroll
    for (const Packed<T, N>& each : loaded) largest = fmaxf(largest, amax(each.floats()));
  }
  largest = row_reduce<0, Max>(largest);
  if (threadIdx.x == 0) p.workspace[blockIdx.x] = largest;
}

template <class T>
Status launch_find_amax(const Params& p, Stream stream) {
  return launch<find_amax<T>>({dim3(p.batch * kAmaxBlocks), dim3(kAmaxThreads)}, stream, p,
                              Divisor<uint32_t>(p.head_dim / kVectorLanes<T>), Divisor<uint32_t>(p.kv_heads));
}

// By one warp.
__device__ __forceinline__ float output_scale(const Params& p, int sample) {
  static_assert(kAmaxBlocks == 4 * kWarpSize);
  constexpr uint32_t kFraction = 0x7fffff;
  const auto maxima = load<float, 4>(p.workspace + sample * kAmaxBlocks + 4 * (threadIdx.x % kWarpSize));
  const float least = fp8_scale(warp_max(amax(maxima.floats())));
  return __uint_as_float((__float_as_uint(least) + kFraction) & ~kFraction);
}

}  // namespace ltx::attention
