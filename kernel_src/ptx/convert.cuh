#pragma once

#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace ltx::ptx {

// Two e4m3 values, the first in the low byte. Values past 448 become 448; NaN stays. sm_89 and later.
__device__ __forceinline__ uint16_t to_e4m3_pair(float first, float second) {
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(first), "f"(second));
  return pair;
}

// Four signed integers as bytes, each limited to 0 to 255; the first is the lowest.
__device__ __forceinline__ uint32_t to_saturated_bytes(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  uint32_t bytes;
  asm("{ .reg .b32 high; cvt.pack.sat.u8.s32.b32 high, %4, %3, 0; cvt.pack.sat.u8.s32.b32 %0, %2, %1, high; }"
      : "=r"(bytes)
      : "r"(a), "r"(b), "r"(c), "r"(d));
  return bytes;
}

// The bits of a * b + c. A subnormal's bits are an integer, which no compiler flag must flush to zero.
__device__ __forceinline__ uint32_t subnormal_fma(float a, float b, float c) {
  uint32_t bits;
  asm("fma.rn.f32 %0, %1, %2, %3;" : "=r"(bits) : "f"(a), "f"(b), "f"(c));
  return bits;
}

// a * b + c on pairs of 16-bit values, subnormals included. bf16 needs sm_80.
template <class T>
__device__ __forceinline__ uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  if constexpr (std::is_same_v<T, __half>) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

}  // namespace ltx::ptx
