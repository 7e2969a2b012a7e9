#pragma once

#include <cuda.h>

namespace emulator {

// What a CUtensorMap holds here: four dimensions of 16-bit values, and boxes of swizzled 128-byte rows.
struct TensorMap {
  char* data;
  int64_t sizes[4], strides[3];
  uint32_t box_rows, box_planes, box_volumes;

  int rows() const { return box_rows * box_planes * box_volumes; }
};

// The 128-byte swizzle: bits 7 to 9 of an address flip bits 4 to 6.
inline uint32_t swizzled(uint32_t address) {
  return address ^ (address >> 3 & 0x70);
}

}  // namespace emulator
