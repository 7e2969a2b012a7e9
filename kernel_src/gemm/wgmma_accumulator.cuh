// A warpgroup's accumulators, and the parts of Hopper's epilogue: each is one pass over the registers.
#pragma once

#include "device/fp8.cuh"
#include "device/reduce.cuh"
#include "device/swizzled_tile.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/tiles.h"

namespace ltx::gemm {

// A thread has four columns, two in each half of the tile, and two neighbouring rows of each fragment of
// eight.
template <class T, int kTileM>
struct WgmmaAccumulator {
  using Staged = SwizzledTile<kTileM, kTileN>;
  static constexpr int kFragments = kTileM / 8;

  float halves[2][kTileM / 2];

  // The weight row of a thread's column, within its half, column / 2.
  __device__ __forceinline__ static int row_in_half(int column) {
    return warp() * 16 + column % 2 * 8 + lane() / 4;
  }

  __device__ __forceinline__ void fence_operand() {
    ptx::fence_operand(halves[0]), ptx::fence_operand(halves[1]);
  }

  struct Integers {
    uint32_t halves[2][kTileM / 2] = {};

    __device__ __forceinline__ void fence_operand() {
      ptx::fence_operand(halves[0]), ptx::fence_operand(halves[1]);
    }
  };

  // What MMAs on this type of operand add to: these values, or zeros that `convert` has to bring here.
  template <class Operand>
  __device__ __forceinline__ decltype(auto) start(const Floats<4>& per_column) {
    if constexpr (std::is_same_v<Operand, int8_t>) {
      return Integers{};
    } else {
      for_each_pair([&](float* pair, int column, int) { pair[0] = pair[1] = per_column[column]; });
      return (*this);
    }
  }

  __device__ __forceinline__ void convert(const Integers& sums) {
#pragma unroll
    for (int i = 0; i < kTileM; ++i) halves[i % 2][i / 2] = static_cast<int32_t>(sums.halves[i % 2][i / 2]);
  }

  __device__ __forceinline__ void scale(const float* per_row, const Floats<4>& per_column,
                                        const Floats<4>& bias) {
    for_each_pair([&](float* pair, int column, int fragment) {
      const float2 scales = own_rows(per_row, fragment);
      pair[0] = fmaf(pair[0] * scales.x, per_column[column], bias[column]);
      pair[1] = fmaf(pair[1] * scales.y, per_column[column], bias[column]);
    });
  }

  __device__ __forceinline__ void round() {
    for_each_pair([&](float* pair, int, int) {
      const float2 rounded = unpack_pair<T>(pack_pair<T>(pair[0], pair[1]));
      pair[0] = rounded.x, pair[1] = rounded.y;
    });
  }

  // A GLU's result is in the first half.
  __device__ __forceinline__ void activate(Activation activation, bool glu) {
    with_activation<T>(activation, [&](auto function) {
#pragma unroll
      for (float& value : halves[0]) value = function(value);
      if (glu) return;
#pragma unroll
      for (float& value : halves[1]) value = function(value);
    });
    if (!glu) return;
#pragma unroll
    for (int i = 0; i < kTileM / 2; ++i) halves[0][i] *= halves[1][i];
  }

  // The tile's rows from `boundary` on take the second gate.
  __device__ __forceinline__ void gate(const Floats<4> (&gates)[2], int boundary) {
    boundary -= lane() % 4 * 2;
    for_each_pair([&](float* pair, int column, int fragment) {
#pragma unroll
      for (int i = 0; i < 2; ++i)
        pair[i] *= 8 * fragment + i < boundary ? gates[0][column] : gates[1][column];
    });
  }

  // value = op(value, the staged value in its place, column)
  template <class Op>
  __device__ __forceinline__ void combine_staged(const Staged& staged, Op op) {
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      uint32_t words[4];
      ptx::ldmatrix_trans(words, own_row(staged, fragment));
#pragma unroll
      for (int column = 0; column < 4; ++column) {
        float* pair = pair_at(column, fragment);
        const float2 values = unpack_pair<T>(words[column]);
        pair[0] = op(pair[0], values.x, column);
        pair[1] = op(pair[1], values.y, column);
      }
    }
  }

  // A warp writes only what it may have read in combine_staged.
  __device__ __forceinline__ void stage(Staged& staged) {
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      uint32_t words[4];
#pragma unroll
      for (int column = 0; column < 4; ++column)
        words[column] = pack_pair<T>(pair_at(column, fragment)[0], pair_at(column, fragment)[1]);
      ptx::stmatrix_trans(own_row(staged, fragment), words);
    }
  }

  // As e4m3, in the first slab. stmatrix moves pairs of bytes, so a lane first fetches two neighbouring
  // columns from the lanes that have them.
  __device__ __forceinline__ void stage_quantized(Staged& staged, const float* per_row) {
    for_each_pair([&](float* pair, int, int fragment) {
      const float2 scales = own_rows(per_row, fragment);
      pair[0] *= scales.x, pair[1] *= scales.y;
    });
    const int even_lane = lane() / 4 % 4 * 8 + lane() % 4;
    const uint32_t bytes = lane() < 16 ? 0x5140 : 0x7362;
    const uint32_t first_row = staged.address(lane() % 8, lane() / 8 % 2 * 4 + warp());
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      uint32_t words[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t own = pack_four_fp8(&halves[half][4 * fragment]);
        words[half] = __byte_perm(__shfl_sync(kFullWarp, own, even_lane),
                                  __shfl_sync(kFullWarp, own, even_lane + 4), bytes);
      }
      ptx::stmatrix_trans(first_row + 8 * fragment * ptx::kSwizzleBytes, words);
    }
  }

 private:
  __device__ __forceinline__ static uint32_t lane() { return threadIdx.x % kWarpSize; }
  __device__ __forceinline__ static uint32_t warp() { return threadIdx.x / kWarpSize % 4; }

  __device__ __forceinline__ float* pair_at(int column, int fragment) {
    return &halves[column / 2][4 * fragment + column % 2 * 2];
  }

  template <class Body>
  __device__ __forceinline__ void for_each_pair(Body body) {
#pragma unroll
    for (int i = 0; i < 4 * kFragments; ++i) body(pair_at(i % 4, i / 4), i % 4, i / 4);
  }

  __device__ __forceinline__ static float2 own_rows(const float* per_row, int fragment) {
    return reinterpret_cast<const float2*>(per_row)[4 * fragment + lane() % 4];
  }

  // The row that this lane names when its warp moves its four columns of a fragment.
  __device__ __forceinline__ static uint32_t own_row(const Staged& staged, int fragment) {
    return staged.address(lane() % 8, lane() / 16 * 8 + warp() * 2 + lane() / 8 % 2) +
           8 * fragment * ptx::kSwizzleBytes;
  }
};

}  // namespace ltx::gemm
