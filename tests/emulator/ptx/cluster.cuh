#pragma once

#include "ptx/mbarrier.cuh"

namespace ltx::ptx {

inline void fence_barrier_init() {}

inline void cluster_sync() {
  emulator::cluster_sync();
}

inline void mbarrier_arrive_cluster(uint32_t barrier, uint32_t rank, bool wanted) {
  mbarrier_arrive(emulator::in_block(barrier, rank), wanted);
}

}  // namespace ltx::ptx
