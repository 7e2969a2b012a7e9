#pragma once

#include "ptx/mbarrier.cuh"

namespace ltx::ptx {

inline constexpr auto mapa = emulator::in_block;

template <class T>
void st_async(uint32_t to, T value, uint32_t barrier) {
  memcpy(emulator::shared_pointer(to, sizeof(T)), &value, sizeof(T));
  Barrier::at(barrier).count(0, -int{sizeof(T)});
}

inline void mbarrier_wait_cluster(uint32_t barrier, uint32_t parity) {
  mbarrier_wait(barrier, parity);
}

}  // namespace ltx::ptx
