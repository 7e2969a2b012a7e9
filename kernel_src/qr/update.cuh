// Applies a panel to a strip in registers: C -= V (T^T (V^T C)) in factoring, and with T for Q.
#pragma once

#include <type_traits>

#include "qr/gemm.cuh"

namespace ltx::qr {

// Starts to copy M, where the weights will be M^T V^T C. It lands with the next fetch of any stage, and the
// block sees it after the barrier that follows.
__device__ __forceinline__ void prefetch_triangle(const Matrices& triangles, int panel, bool transposed) {
  auto& to = BlockTeam::memory().triangle;
#pragma unroll
  for (int nth = 0; nth < kWarpRows; ++nth) {
    const int j = kWarpRows * warp() + nth, row = kWidth * panel + j;
    ptx::cp_async_word(ptx::shared_address(transposed ? &to[lane()][j] : &to[j][lane()]),
                       triangles.at(row, lane()), row < triangles.rows && lane() < triangles.columns);
  }
}

// From V^T C in shared memory. Each thread takes a chunk of two rows.
__device__ __forceinline__ void make_weights(float* vtc) {
  BlockMemory& memory = BlockTeam::memory();
  const int row = threadIdx.x / kChunks * 2, chunk = threadIdx.x % kChunks;
  float acc[2][4] = {};
#pragma unroll
  for (int term = 0; term < kWidth; ++term) {
    float values[4];
    unpack(values, chunks_of(vtc)[square_index(term, chunk)]);
    const float2 factors = *reinterpret_cast<const float2*>(&memory.triangle[term][row]);
#pragma unroll
    for (int column = 0; column < 4; ++column) {
      acc[0][column] = fmaf(factors.x, values[column], acc[0][column]);
      acc[1][column] = fmaf(factors.y, values[column], acc[1][column]);
    }
  }
  chunks_of(memory.weights)[square_index(row, chunk)] = pack(acc[0]);
  chunks_of(memory.weights)[square_index(row + 1, chunk)] = pack(acc[1]);
  __syncthreads();
}

// The rows of a panel's V that a block holds, fetched into its stage.
template <class Config>
class Reflectors {
 public:
  __device__ __forceinline__ Reflectors(const Matrices& packed, int panel, const Stage& stage,
                                        const Rows& rows)
      : stage_(stage),
        begin_(rows.slots_above(kWidth * panel) / Config::kGroup * Config::kGroup),
        end_(round_up(rows.slots, Config::kGroup)) {
    stage.fetch_reflectors(packed, panel, rows, begin_, end_);
  }

  __device__ __forceinline__ void project(float (&acc)[8][4], const Tile<Config::kSlots>& c) const {
    Gemms::project(acc, c.values, stage_, begin_, end_);
  }

  __device__ __forceinline__ void subtract_from(Tile<Config::kSlots>& c) const {
    Gemms::subtract(c.values, stage_, chunks_of(BlockTeam::memory().weights), begin_, end_);
  }

 private:
  using Gemms = std::conditional_t<Config::kTensorCores, Tf32x3Gemms<Config>, SimtGemms<Config>>;

  const Stage stage_;
  const int begin_, end_;  // slots, in whole groups
};

template <class Config, class Team>
__device__ __forceinline__ void apply_panel(const Params& p, int matrix, int panel, bool transposed,
                                            Tile<Config::kSlots>& c, const Stage& stage, const Rows& rows,
                                            Team& team) {
  prefetch_triangle(p.triangles[matrix], panel, transposed);
  const Reflectors<Config> v(p.packed[matrix], panel, stage, rows);
  float acc[8][4] = {};
  v.project(acc, c);
  make_weights(team.sum_blocks(team.sum_warps(acc)));
  v.subtract_from(c);
}

}  // namespace ltx::qr
