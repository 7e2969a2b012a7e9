// The operands of tcgen05 that are bit fields. Plain C++, so that they are tested on the host.
#pragma once

#include <cstdint>

namespace ltx::ptx {

// Tensor memory has 128 lanes of this many 32-bit columns. Row i of an accumulator is in lane i.
constexpr int kTmemColumns = 512;

constexpr uint32_t tmem_offset(int lane, int column) {
  return lane << 16 | column;
}

// A matrix in shared memory, in rows of 128 bytes with TMA's 128-byte swizzle, from a multiple of 1,024 on.
struct SmemDescriptor {
  uint32_t low;

  // `slab_bytes` leads to the next 64 columns; only a transposed operand has more.
  static constexpr SmemDescriptor at(uint32_t address, uint32_t slab_bytes = 16) {
    return {(address & 0x3ffff) >> 4 | slab_bytes >> 4 << 16};
  }
  constexpr SmemDescriptor operator+(uint32_t bytes) const { return {low + (bytes >> 4)}; }
  constexpr uint64_t bits() const {
    constexpr uint64_t kEightRows = 8 * 128 >> 4, kVersion = 1, kSwizzle128 = 2;
    return low | kEightRows << 32 | kVersion << 46 | kSwizzle128 << 61;
  }
};

// d[rows x columns] = a[rows x 16] * b[16 x columns], from 16-bit values into fp32.
struct InstrDescriptor {
  int rows, columns;
  bool bfloat16;
  bool transposed = false;  // rows of `b` in memory run along N, and not along K

  constexpr uint32_t bits() const {
    constexpr uint32_t kFloatAccumulator = 1;
    return kFloatAccumulator << 4 | bfloat16 << 7 | bfloat16 << 10 | transposed << 16 | columns >> 3 << 17 |
           rows >> 4 << 24;
  }
};

}  // namespace ltx::ptx
