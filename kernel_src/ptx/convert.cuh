#pragma once

#include <cstdint>

namespace ltx::ptx {

// Two e4m3 values, the first in the low byte. Values past 448 become 448; NaN stays. sm_89 and later.
__device__ __forceinline__ uint16_t to_e4m3_pair(float first, float second) {
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(first), "f"(second));
  return pair;
}

}  // namespace ltx::ptx
