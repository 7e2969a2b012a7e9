// Copies from global to shared memory. On sm_75 they are done by the time the call returns.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace ltx::ptx {

// Of 16 bytes. Writes zeros, and reads nothing, unless `wanted`.
__device__ __forceinline__ void cp_async(uint32_t to, const void* from, bool wanted) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               :
               : "r"(to), "l"(from), "r"(wanted ? 16 : 0)
               : "memory");
#else
  *static_cast<uint4*>(__cvta_shared_to_generic(to)) =
      wanted ? __ldcg(static_cast<const uint4*>(from)) : uint4{};
#endif
}

// As cp_async, for four bytes.
__device__ __forceinline__ void cp_async_word(uint32_t to, const void* from, bool wanted) {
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

__device__ __forceinline__ void cp_async_commit() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Until at most kPending of this thread's committed groups are unfinished.
template <int kPending>
__device__ __forceinline__ void cp_async_wait() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" : : "n"(kPending) : "memory");
#endif
}

}  // namespace ltx::ptx
