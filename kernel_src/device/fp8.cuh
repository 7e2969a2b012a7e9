// A quantised row is e4m3 values and one scale that multiplies them.
#pragma once

#include <cfloat>

#include "device/vector.cuh"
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

}  // namespace ltx
