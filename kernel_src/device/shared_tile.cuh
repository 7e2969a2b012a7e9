// Tiles in shared memory and a warp's two GEMMs on them, for the mma.sync kernels.
#pragma once

#include "device/reduce.cuh"
#include "device/vector.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/mma.cuh"
#include "ptx/shared.cuh"

namespace ltx {

// Rows of D 16-bit values. The 16-byte chunks of a row are permuted so that eight rows of one column
// of chunks lie in different banks. The start is aligned to 128 bytes.
template <int kRows, int D>
struct SharedTile {
  static constexpr int kChunks = D / 8;
  static constexpr int kRowBytes = 2 * D;
  static constexpr int kBytes = kRows * kRowBytes;

  uint32_t start;

  __device__ __forceinline__ uint32_t address(uint32_t row, uint32_t chunk) const {
    return start + row * kRowBytes + (chunk ^ row % 8) * kVectorBytes;
  }

  // From a lane's address in the first block of 16 x 16 values to its address in another.
  __device__ __forceinline__ static uint32_t in_block(uint32_t lane_address, int block_row,
                                                      int block_column) {
    return (lane_address ^ block_column % 4 * 32) + block_column / 4 * 128 + block_row * 16 * kRowBytes;
  }

  // By kThreads threads. What is past `rows` or `columns` becomes zero.
  template <int kThreads, class T>
  __device__ __forceinline__ void load(const T* from, int64_t row_stride, int rows, int columns) const {
    constexpr int kRowsAtOnce = kThreads / kChunks;
    const uint32_t first_row = threadIdx.x % kThreads / kChunks, chunk = threadIdx.x % kChunks;
    const int own_rows = 8 * chunk < columns ? rows - static_cast<int>(first_row) : 0;
    from += first_row * row_stride + 8 * chunk;
#pragma unroll
    for (int row = 0; row < kRows; row += kRowsAtOnce, from += kRowsAtOnce * row_stride) {
      ptx::cp_async(address(first_row + row % 8, chunk) + row / 8 * 8 * kRowBytes, from, row < own_rows);
    }
  }
};

// acc += a tile^T for M tiles of 16 rows of a. fragment(m, step, to) gives columns 16 * step on of tile m.
template <class T, int M, int kRows, int D, class Fragment>
__device__ __forceinline__ void warp_gemm_nt(float (&acc)[M][kRows / 2], Fragment fragment,
                                             SharedTile<kRows, D> tile) {
  const uint32_t lane = threadIdx.x % kWarpSize;
  const uint32_t own = tile.address(lane % 8 + lane / 16 * 8, lane / 8 % 2);
#pragma unroll
  for (int step = 0; step < D / 16; ++step) {
    uint32_t a[M][4];
#pragma unroll
    for (int m = 0; m < M; ++m) fragment(m, step, a[m]);
#pragma unroll
    for (int block = 0; block < kRows / 16; ++block) {
      uint32_t b[4];
      ptx::ldmatrix(b, tile.in_block(own, block, step));
#pragma unroll
      for (int m = 0; m < M; ++m) {
        ptx::mma<T>(&acc[m][8 * block], a[m], b);
        ptx::mma<T>(&acc[m][8 * block + 4], a[m], b + 2);
      }
    }
  }
}

// acc += a tile, for an a in registers.
template <class T, int M, int kRows, int D>
__device__ __forceinline__ void warp_gemm_nn(float (&acc)[M][D / 2], const uint32_t (&a)[M][kRows / 4],
                                             SharedTile<kRows, D> tile) {
  const uint32_t lane = threadIdx.x % kWarpSize;
  const uint32_t own = tile.address(lane % 16, lane / 16);
#pragma unroll
  for (int step = 0; step < kRows / 16; ++step) {
#pragma unroll
    for (int block = 0; block < D / 16; ++block) {
      uint32_t b[4];
      ptx::ldmatrix_trans(b, tile.in_block(own, step, block));
#pragma unroll
      for (int m = 0; m < M; ++m) {
        ptx::mma<T>(&acc[m][8 * block], &a[m][4 * step], b);
        ptx::mma<T>(&acc[m][8 * block + 4], &a[m][4 * step], b + 2);
      }
    }
  }
}

}  // namespace ltx
