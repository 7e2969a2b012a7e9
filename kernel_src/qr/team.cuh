// Sums over the threads that hold a strip, always in the same order.
#pragma once

#include "device/dynamic_shared.cuh"
#include "qr/strip.cuh"

namespace ltx::qr {

// Of the column whose number is the lane's.
struct Column {
  float total;
  float pivot;  // its value in the pivot row
};

// Where a chunk of V^T C, or of the weights, lies in its square. A thread holds rows 8t to 8t + 7 of chunk g.
__device__ __forceinline__ int square_index(int row, int chunk) {
  return row * kChunks + (chunk ^ (row / 8 * 2));
}

// A thread's share of a square is two chunks.
struct Share {
  float4 chunks[2];

  __device__ __forceinline__ static int index(int nth) { return nth * kThreads + threadIdx.x; }

  __device__ __forceinline__ static Share sum_of(float* squares, int count) {
    Share sum{{chunks_of(squares)[index(0)], chunks_of(squares)[index(1)]}};
#pragma unroll 4
    for (int square = 1; square < count; ++square) {
      const float4* next = chunks_of(squares + square * kSquare);
      sum = {{plus(sum.chunks[0], next[index(0)]), plus(sum.chunks[1], next[index(1)])}};
    }
    return sum;
  }

  __device__ __forceinline__ void store(float* square) const {
    chunks_of(square)[index(0)] = chunks[0], chunks_of(square)[index(1)] = chunks[1];
  }
};

class BlockTeam {
 public:
  __device__ __forceinline__ explicit BlockTeam(int /* blocks */ = 1) {}

  // clang-format off
  __device__ __forceinline__ static BlockMemory& memory() { return *dynamic_shared<BlockMemory>(); }
  __device__ __forceinline__ static float* squares() { return reinterpret_cast<float*>(&memory() + 1); }
  __device__ __forceinline__ int blocks() const { return 1; }
  __device__ __forceinline__ int rank() const { return 0; }
  __device__ __forceinline__ void finish() const {}
  // clang-format on

  // By the threads that hold the pivot row, before reduce_columns.
  __device__ __forceinline__ void offer_pivot_row(const float (&values)[4]) const {
    chunks_of(memory().pivot_row[turn_ % 2])[own_chunk()] = pack(values);
  }

  // Takes a value for each of the thread's columns. Calls alternate buffers, so one barrier is enough.
  template <class Op>
  __device__ __forceinline__ Column reduce_columns(const float (&values)[4], bool /* has_pivot_row */) {
    const Op op{};
    // Each exchange halves the columns that a lane answers for, until it has the one of its own number.
    const auto halve = [&](float low, float high, int distance) {
      const bool upper = lane() & distance;
      return op(upper ? high : low, __shfl_xor_sync(kFullWarp, upper ? low : high, distance));
    };
    float even = halve(values[0], values[2], 2), odd = halve(values[1], values[3], 2);
    const unsigned buffer = turn_++ % 2;
    auto& partials = memory().column_partials[buffer];
    partials[warp()][lane()] = halve(even, odd, 1);
    __syncthreads();
    return {op(op(partials[0][lane()], partials[1][lane()]), op(partials[2][lane()], partials[3][lane()])),
            memory().pivot_row[buffer][lane()]};
  }

  // The sum of every warp's V^T C.
  __device__ __forceinline__ static Share sum_warps(const float (&vtc)[8][4]) {
#pragma unroll
    for (int row = 0; row < 8; ++row) {
      chunks_of(memory().partials[warp()])[square_index(8 * own_pair() + row, own_chunk())] = pack(vtc[row]);
    }
    __syncthreads();
    return Share::sum_of(memory().partials[0], kWarps);
  }

  // Returns the sum over the team's blocks, in shared memory.
  __device__ __forceinline__ float* sum_blocks(const Share& share) const {
    share.store(memory().partials[0]);
    __syncthreads();
    return memory().partials[0];
  }

 private:
  unsigned turn_ = 0;
};

}  // namespace ltx::qr
