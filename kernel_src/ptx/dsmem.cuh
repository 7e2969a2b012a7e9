// Distributed shared memory: stores to another block of the cluster, which count as bytes on a barrier there.
// sm_90 and later.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace ltx::ptx {

// Where this block's shared address lies in the block of this rank.
__device__ __forceinline__ uint32_t mapa(uint32_t address, uint32_t rank) {
  uint32_t remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
  return remote;
}

// Both addresses come from mapa, with one rank.
__device__ __forceinline__ void st_async(uint32_t to, float2 values, uint32_t barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%1, %2}, [%3];"
               :
               : "r"(to), "r"(__float_as_uint(values.x)), "r"(__float_as_uint(values.y)), "r"(barrier)
               : "memory");
}

__device__ __forceinline__ void st_async(uint32_t to, float4 values, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];"
      :
      : "r"(to), "r"(__float_as_uint(values.x)), "r"(__float_as_uint(values.y)),
        "r"(__float_as_uint(values.z)), "r"(__float_as_uint(values.w)), "r"(barrier)
      : "memory");
}

// As mbarrier_wait(), and what other blocks have sent can then be read.
__device__ __forceinline__ void mbarrier_wait_cluster(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again; }"
      :
      : "r"(barrier), "r"(parity)
      : "memory");
}

}  // namespace ltx::ptx
