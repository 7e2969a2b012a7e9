#pragma once

#include "ptx/mbarrier.cuh"

namespace ltx::ptx {

inline void publish_barriers() {}

inline void sync_cluster() {
  emulator::sync_cluster();
}

inline void arrive_in_block(uint32_t barrier, uint32_t rank, bool wanted) {
  arrive(emulator::in_block(barrier, rank), wanted);
}

}  // namespace ltx::ptx
