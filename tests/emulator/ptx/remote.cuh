#pragma once

#include "ptx/mbarrier.cuh"

namespace ltx::ptx {

using emulator::in_block;

template <class T>
void send(uint32_t to, T value, uint32_t barrier) {
  memcpy(emulator::shared_pointer(to, sizeof(T)), &value, sizeof(T));
  Barrier::at(barrier).count(0, -int{sizeof(T)});
}

inline void wait_for_cluster(uint32_t barrier, uint32_t parity) {
  wait(barrier, parity);
}

}  // namespace ltx::ptx
