#pragma once

#include <cstdint>

namespace ltx::ptx {

// The value, which the compiler now has to keep: it cannot compute it again at each use to save a register.
__device__ __forceinline__ uint32_t opaque(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

}  // namespace ltx::ptx
