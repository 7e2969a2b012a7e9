// Between the blocks of a cluster. sm_90 and later.
#pragma once

#include <cstdint>

namespace ltx::ptx {

// Between initialising barriers and cluster_sync().
__device__ __forceinline__ void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// By every thread of every block. It orders no other writes.
__device__ __forceinline__ void cluster_sync() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
}

// On the barrier that lies at the same address in the block of this rank.
__device__ __forceinline__ void mbarrier_arrive_cluster(uint32_t barrier, uint32_t rank, bool wanted) {
  asm volatile(
      "{ .reg .pred p; .reg .b32 remote; setp.ne.b32 p, %2, 0;\n"
      "mapa.shared::cluster.u32 remote, %0, %1;\n"
      "@p mbarrier.arrive.shared::cluster.b64 _, [remote]; }"
      :
      : "r"(barrier), "r"(rank), "r"(int{wanted})
      : "memory");
}

}  // namespace ltx::ptx
