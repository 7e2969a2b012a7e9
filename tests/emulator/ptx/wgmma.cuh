// Of wgmma, only the form with `a` in registers and rows of `b` along k. It is done when it is issued.
#pragma once

#include "ptx/mma.cuh"
#include "tensor_map.h"

namespace ltx::ptx {

constexpr int kWarpgroupSize = 128;
constexpr int kSwizzleBytes = 128;

template <int kRegisters>
void setmaxnreg_inc() {}

template <int kRegisters>
void setmaxnreg_dec() {}

template <class Registers>
void fence_operand(Registers&) {}

struct WgmmaDescriptor {
  uint32_t address;

  static WgmmaDescriptor at(uint32_t address) { return {address}; }
  WgmmaDescriptor operator+(uint32_t bytes) const { return {address + bytes}; }
};

template <class T, class Sum, int N>
void wgmma(Sum (&d)[N], const uint32_t* a, WgmmaDescriptor b, bool accumulate) {
  const emulator::Offer* lanes = emulator::exchange(~0u, a, 4 * sizeof(*a));
  const int lane = emulator::lane();
  const Line rows[] = {gather(lanes, lane / 4, 0, 2), gather(lanes, lane / 4, 1, 3)};
  for (int i = 0; i < N; ++i) {
    const uint32_t start = b.address + (i / 4 * 8 + lane % 4 * 2 + i % 2) * kSwizzleBytes;
    Line column;
    for (int half = 0; half < 2; ++half) {
      memcpy(column.words + 4 * half, emulator::shared_pointer(emulator::swizzled(start + 16 * half), 16),
             16);
    }
    if (!accumulate) d[i] = 0;
    add_to(d[i], rows[i / 2 % 2].dot<T>(column));
  }
  __syncwarp();
}

inline void wgmma_fence() {}
inline void wgmma_commit() {}

template <int kPending>
void wgmma_wait() {}

}  // namespace ltx::ptx
