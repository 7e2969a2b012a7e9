// A wgmma is done when it is issued. A transposed operand has 64 columns.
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

  static WgmmaDescriptor at(uint32_t address, uint32_t = 16) { return {address}; }
  WgmmaDescriptor operator+(uint32_t bytes) const { return {address + bytes}; }
};

// 32 bytes along k. Transposed, they are 16-bit values from as many rows.
template <bool kTransposed>
Line line_of(WgmmaDescriptor matrix, int index) {
  constexpr int kPiece = kTransposed ? 2 : 16;
  Line line;
  for (int at = 0; at < 32; at += kPiece) {
    const uint32_t offset = kTransposed ? at / 2 * kSwizzleBytes + 2 * index : index * kSwizzleBytes + at;
    memcpy(reinterpret_cast<char*>(line.words) + at,
           emulator::shared_pointer(emulator::swizzled(matrix.address + offset), kPiece), kPiece);
  }
  return line;
}

template <class T, bool kTransposed, class Sum, int N>
void multiply_rows(Sum (&d)[N], const Line (&rows)[2], WgmmaDescriptor b, bool accumulate) {
  for (int i = 0; i < N; ++i) {
    if (!accumulate) d[i] = 0;
    add_to(d[i],
           rows[i / 2 % 2].dot<T>(line_of<kTransposed>(b, i / 4 * 8 + emulator::lane() % 4 * 2 + i % 2)));
  }
  __syncwarp();
}

template <class T, bool kTransposed = false, class Sum, int N>
void wgmma(Sum (&d)[N], const uint32_t* a, WgmmaDescriptor b, bool accumulate) {
  const emulator::Offer* lanes = emulator::exchange(~0u, a, 4 * sizeof(*a));
  const int row = emulator::lane() / 4;
  multiply_rows<T, kTransposed>(d, {gather(lanes, row, 0, 2), gather(lanes, row, 1, 3)}, b, accumulate);
}

template <class T, bool kTransposed = false, bool kTransposedA = false, class Sum, int N>
void wgmma(Sum (&d)[N], WgmmaDescriptor a, WgmmaDescriptor b, bool accumulate) {
  const int row = threadIdx.x / 32 % 4 * 16 + emulator::lane() / 4;
  multiply_rows<T, kTransposed>(d, {line_of<kTransposedA>(a, row), line_of<kTransposedA>(a, row + 8)}, b,
                                accumulate);
}

inline void wgmma_fence() {}
inline void wgmma_commit() {}

template <int kPending>
void wgmma_wait() {}

}  // namespace ltx::ptx
