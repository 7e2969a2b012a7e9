// From 8-bit weights to the operands of 16-bit MMAs: exact, and with no conversion instruction.
#pragma once

#include "device/vector.cuh"
#include "ptx/convert.cuh"

namespace ltx {

// Of bytes 2 * pair and 2 * pair + 1. The low seven bits go into a mantissa, and the sign bit into what is
// taken from it.
template <class T>
__device__ __forceinline__ uint32_t widen_int8_pair(uint32_t bytes, int pair) {
  constexpr bool kIsHalf = std::is_same_v<T, __half>;
  constexpr uint32_t kUnitSteps = kIsHalf ? 0x64006400 : 0x43004300;  // 1024 and 128
  constexpr uint32_t kMinusOne = kIsHalf ? 0xbc00bc00 : 0xbf80bf80;
  const uint32_t spread = __byte_perm(bytes, kUnitSteps, pair ? 0x5352 : 0x5150);
  return ptx::fma_pairs<T>(spread & 0xff80ff80, kMinusOne, spread & 0xff7fff7f);
}

// The bits move to their places, and a power of two corrects the exponent's bias. NaN becomes 480; the
// row's scale is then NaN too.
template <class T>
__device__ __forceinline__ uint32_t widen_e4m3_pair(uint32_t bytes, int pair) {
  constexpr bool kIsHalf = std::is_same_v<T, __half>;
  constexpr uint32_t kRebias = kIsHalf ? 0x5c005c00 : 0x7b807b80;  // 2^8 and 2^120
  constexpr uint32_t kSigns = 0x80008000;
  const uint32_t high = __byte_perm(bytes, 0, pair ? 0x3424 : 0x1404);
  return ptx::fma_pairs<T>((high & ~kSigns) >> (kIsHalf ? 1 : 4) | (high & kSigns), kRebias, kSigns);
}

}  // namespace ltx
