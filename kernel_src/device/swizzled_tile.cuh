#pragma once

#include "device/vector.cuh"
#include "ptx/mbarrier.cuh"
#include "ptx/shared.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace ltx {

// kRows x D values as TMA writes them: slabs of 64 columns (one swizzle atom wide), each with 128-byte
// swizzled rows.
template <int kRows, int D>
struct alignas(1024) SwizzledTile {
  static constexpr int kSlabs = D / 64;
  static constexpr int kSlabBytes = kRows * ptx::kSwizzleBytes;

  uint4 chunks[kSlabs][kRows][8];

  __device__ __forceinline__ uint32_t address() const { return ptx::shared_address(chunks); }

  // Of the eight values from column 8 * chunk on.
  __device__ __forceinline__ const uint4& at(int row, int chunk) const {
    return chunks[chunk / 8][row][chunk % 8 ^ row % 8];
  }
  __device__ __forceinline__ uint32_t address(int row, int chunk) const {
    return ptx::shared_address(&at(row, chunk));
  }

  // Writes a warp's accumulators, which are 16 rows, as T.
  template <class T>
  __device__ __forceinline__ void stage(const float (&acc)[D / 2], int first_row = 0) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int step = 0; step < D / 16; ++step) {
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) words[i] = pack_pair<T>(acc[8 * step + 2 * i], acc[8 * step + 2 * i + 1]);
      ptx::stmatrix(address(first_row + lane % 16, 2 * step + lane / 16), words);
    }
  }

  // From a descriptor's start to columns 16 * step on, or to those rows of an operand that is transposed.
  static constexpr int step_bytes(int step, bool transposed = false) {
    return transposed ? 16 * step * ptx::kSwizzleBytes : step / 4 * kSlabBytes + step % 4 * 32;
  }

  __device__ __forceinline__ void load(const CUtensorMap& map, int token, int head, int sample,
                                       uint32_t barrier) {
    ptx::mbarrier_arrive_expect_tx(barrier, sizeof(chunks));
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      ptx::tma_load(address() + slab * kSlabBytes, map, {64 * slab, token, head, sample}, barrier);
    }
  }
};

}  // namespace ltx
