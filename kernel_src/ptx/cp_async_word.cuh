#pragma once

#include "ptx/cp_async.cuh"

namespace ltx::ptx {

// As copy_async, for four bytes.
__device__ __forceinline__ void copy_word_async(uint32_t to, const void* from, bool wanted) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
               :
               : "r"(to), "l"(from), "r"(wanted ? 4 : 0)
               : "memory");
#else
  *static_cast<uint32_t*>(__cvta_shared_to_generic(to)) =
      wanted ? __ldcg(static_cast<const uint32_t*>(from)) : 0;
#endif
}

}  // namespace ltx::ptx
