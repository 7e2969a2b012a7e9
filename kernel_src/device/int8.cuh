// INT8 has no range for outliers, so both operands of a GEMM are first multiplied by one orthogonal matrix:
// Hadamard blocks along K. Their product stays the same, and an outlier is spread over its block.
#pragma once

#include <cfloat>

#include "device/reduce.cuh"
#include "device/vector.cuh"

namespace ltx {

// The bits of this plus a small integer are the bits of this, plus the integer.
constexpr float kIntegerMagic = 0x1.8p23f;

// For values up to `largest`. It is a normal number, so its inverse is finite and zeros stay zeros.
__device__ __forceinline__ float int8_scale(float largest) {
  return fmaxf(largest * (1.0f / 127.0f), FLT_MIN);
}

// A magnitude that a maximum does not lose. INT8 has no NaN, so a row's scale has to carry it.
__device__ __forceinline__ float nan_to_infinity(float value) {
  return fminf(fabsf(value), INFINITY);
}

__device__ __forceinline__ uint32_t pack_four_int8(const float* values, float inverse_scale) {
  const auto rounded = [&](int i) { return __float_as_uint(fmaf(values[i], inverse_scale, kIntegerMagic)); };
  return __byte_perm(__byte_perm(rounded(0), rounded(1), 0x40), __byte_perm(rounded(2), rounded(3), 0x40),
                     0x5410);
}

// The square root of kRotationBlock, by which `hadamard` lengthens a row.
constexpr float kHadamardGain = 8.0f;

// By a whole warp, whose neighbouring lanes hold a block in order. Every result depends on all of its block.
template <int N>
__device__ __forceinline__ void hadamard(Floats<N>& x) {
#pragma unroll
  for (int distance = 1; distance < N; distance *= 2) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i & distance) continue;
      const float first = x[i], second = x[i + distance];
      x[i] = first + second, x[i + distance] = first - second;
    }
  }
#pragma unroll
  for (int distance = 1; distance < kRotationBlock / N; distance *= 2) {
    const float sign = threadIdx.x & distance ? -1.0f : 1.0f;
#pragma unroll
    for (float& value : x.values) value = fmaf(value, sign, __shfl_xor_sync(kFullWarp, value, distance));
  }
}

}  // namespace ltx
