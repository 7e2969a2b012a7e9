#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace ltx::ptx {

// Spelled out because the compiler splits some 16-byte assignments into four stores, and moves the
// arithmetic before a conditional store into a branch.
__device__ __forceinline__ void store_global(void* address, uint4 words, bool wanted = true) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.b32 [%0], {%1, %2, %3, %4}; }"
               :
               : "l"(address), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w), "r"(int{wanted})
               : "memory");
}

#define LTX_LOAD_OR_ZERO(HINTS)                                        \
  asm volatile(                                                        \
      "{ .reg .pred p; setp.ne.b32 p, %5, 0;\n"                        \
      "@p ld.global" HINTS ".v4.b32 {%0, %1, %2, %3}, [%4]; }"         \
      : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3]) \
      : "l"(address), "r"(int{wanted})                                 \
      : "memory")

// Zeros, and no access, unless `wanted`. kOnce leaves L1 to what will be read again.
template <bool kOnce>
__device__ __forceinline__ void load_or_zero(uint32_t (&words)[4], const void* address, bool wanted) {
  words[0] = words[1] = words[2] = words[3] = 0;
  if constexpr (kOnce) {
    LTX_LOAD_OR_ZERO(".L1::no_allocate.L2::128B");
  } else {
    LTX_LOAD_OR_ZERO("");
  }
}

#undef LTX_LOAD_OR_ZERO

// From L2, each time: for a value that is also read before the prior kernel has finished.
__device__ __forceinline__ int32_t load_fresh(const int32_t* address) {
  int32_t value;
  asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

// Both prefetches are empty before sm_90.
__device__ __forceinline__ void prefetch_line_to_l2(const void* address) {
#if __CUDA_ARCH__ >= 900
  asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
#endif
}

// Address and size are multiples of 16 bytes.
__device__ __forceinline__ void prefetch_to_l2(const void* address, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" : : "l"(address), "r"(bytes));
#endif
}

}  // namespace ltx::ptx
