// A quantised row is e4m3 values and one scale that multiplies them.
#pragma once

#include <cfloat>

#include "device/vector.cuh"
#include "host/integer.h"
#include "ptx/convert.cuh"

namespace ltx {

constexpr int kFp8Lanes = 8;  // of one vector of 16-bit values

// For values up to `largest`. It is a normal number, so its inverse is finite and zeros stay zeros.
__device__ __forceinline__ float fp8_scale(float largest) {
  return fmaxf(largest * (1.0f / 448.0f), FLT_MIN);
}

__device__ __forceinline__ uint32_t pack_four_fp8(const float* values) {
  return ptx::to_e4m3_pair(values[0], values[1]) | uint32_t{ptx::to_e4m3_pair(values[2], values[3])} << 16;
}

__device__ __forceinline__ uint2 pack_fp8(const Floats<kFp8Lanes>& row) {
  return {pack_four_fp8(row.values), pack_four_fp8(row.values + 4)};
}

// Stored values. Both formats widen to fp16 by moving bits, on every arch.
struct E5M2 {
  uint8_t bits;

  // Each value of the pair is in the upper byte of its half of the word.
  __device__ __forceinline__ static float2 unpack(uint32_t pair) { return unpack_pair<__half>(pair); }
};

struct E4M3 {
  uint8_t bits;

  __device__ __forceinline__ static float2 unpack(uint32_t pair) {
    constexpr uint32_t kSigns = 0x80008000;
    const uint32_t magnitudes = pair & ~kSigns;
    const uint32_t nans = (magnitudes + 0x01000100) & kSigns;  // only all ones carry this far
    const float2 values = unpack_pair<__half>((pair & kSigns) | (magnitudes | nans) >> 1);
    return {values.x * 256.0f, values.y * 256.0f};  // the exponents' biases differ by 8
  }
};

template <class T, int N>
struct alignas(N) PackedBytes {
  std::conditional_t<N % 4 == 0, uint32_t, uint8_t> words[ceil_div(N, 4)];

  __device__ __forceinline__ Floats<N> floats() const {
    Floats<N> result;
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      const float2 pair = T::unpack(__byte_perm(words[i / 4], 0, i % 4 == 0 ? 0x1404 : 0x3424));
      result[i] = pair.x;
      if (i + 1 < N) result[i + 1] = pair.y;
    }
    return result;
  }
};

template <int N>
struct Packed<E4M3, N> : PackedBytes<E4M3, N> {};
template <int N>
struct Packed<E5M2, N> : PackedBytes<E5M2, N> {};

}  // namespace ltx
