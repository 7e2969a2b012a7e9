// A warpgroup's tile of sums, and the parts of Hopper's epilogue: each is one pass over the registers.
#pragma once

#include "device/fp8.cuh"
#include "device/reduce.cuh"
#include "device/swizzled_tile.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/tiles.h"

namespace ltx::gemm {

// A thread has four features, two in each half of the tile, and two neighbours of every eight tokens.
template <class T, int kTokens>
struct WgmmaSums {
  using Staged = SwizzledTile<kTokens, kTileFeatures>;
  static constexpr int kEights = kTokens / 8;

  float halves[2][kTokens / 2];

  // Where a thread's feature lies in its half, feature / 2.
  __device__ __forceinline__ static int row_in_half(int feature) {
    return warp() * 16 + feature % 2 * 8 + lane() / 4;
  }

  __device__ __forceinline__ void pin() { ptx::pin(halves[0]), ptx::pin(halves[1]); }

  __device__ __forceinline__ void fill(const Floats<4>& by_feature) {
    for_each_pair([&](float* pair, int feature, int) { pair[0] = pair[1] = by_feature[feature]; });
  }

  __device__ __forceinline__ void scale(const float* by_token, const Floats<4>& by_feature,
                                        const Floats<4>& bias) {
    for_each_pair([&](float* pair, int feature, int eight) {
      const float2 tokens = own_tokens(by_token, eight);
      pair[0] = fmaf(pair[0] * tokens.x, by_feature[feature], bias[feature]);
      pair[1] = fmaf(pair[1] * tokens.y, by_feature[feature], bias[feature]);
    });
  }

  // A pair's result is in the first half.
  __device__ __forceinline__ void activate(Activation activation, bool paired) {
    with_activation<T>(activation, [&](auto function) {
#pragma unroll
      for (float& sum : halves[0]) sum = function(sum);
      if (paired) return;
#pragma unroll
      for (float& sum : halves[1]) sum = function(sum);
    });
    if (!paired) return;
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) halves[0][i] *= halves[1][i];
  }

  // The tile's tokens from `boundary` on take the second gate.
  __device__ __forceinline__ void gate(const Floats<4> (&gates)[2], int boundary) {
    boundary -= lane() % 4 * 2;
    for_each_pair([&](float* pair, int feature, int eight) {
#pragma unroll
      for (int i = 0; i < 2; ++i) pair[i] *= 8 * eight + i < boundary ? gates[0][feature] : gates[1][feature];
    });
  }

  // sum = join(sum, the staged value in its place, feature)
  template <class Join>
  __device__ __forceinline__ void join_staged(const Staged& staged, Join join) {
#pragma unroll
    for (int eight = 0; eight < kEights; ++eight) {
      uint32_t words[4];
      ptx::load_matrices_transposed(words, own_row(staged, eight));
#pragma unroll
      for (int feature = 0; feature < 4; ++feature) {
        float* pair = pair_at(feature, eight);
        const float2 values = unpack_pair<T>(words[feature]);
        pair[0] = join(pair[0], values.x, feature);
        pair[1] = join(pair[1], values.y, feature);
      }
    }
  }

  // A warp writes only what it may have read in join_staged.
  __device__ __forceinline__ void stage(Staged& staged) {
#pragma unroll
    for (int eight = 0; eight < kEights; ++eight) {
      uint32_t words[4];
#pragma unroll
      for (int feature = 0; feature < 4; ++feature)
        words[feature] = pack_pair<T>(pair_at(feature, eight)[0], pair_at(feature, eight)[1]);
      ptx::store_matrices_transposed(own_row(staged, eight), words);
    }
  }

  // As e4m3, in the first slab. stmatrix moves pairs of bytes, so a lane first fetches two neighbouring
  // features from the lanes that have them.
  __device__ __forceinline__ void stage_quantized(Staged& staged, const float* by_token) {
    for_each_pair([&](float* pair, int, int eight) {
      const float2 tokens = own_tokens(by_token, eight);
      pair[0] *= tokens.x, pair[1] *= tokens.y;
    });
    const int even_lane = lane() / 4 % 4 * 8 + lane() % 4;
    const uint32_t bytes = lane() < 16 ? 0x5140 : 0x7362;
    const uint32_t first_row = staged.address(lane() % 8, lane() / 8 % 2 * 4 + warp());
#pragma unroll
    for (int eight = 0; eight < kEights; ++eight) {
      uint32_t words[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t own = pack_four_fp8(&halves[half][4 * eight]);
        words[half] = __byte_perm(__shfl_sync(kFullWarp, own, even_lane),
                                  __shfl_sync(kFullWarp, own, even_lane + 4), bytes);
      }
      ptx::store_matrices_transposed(first_row + 8 * eight * ptx::kSwizzleBytes, words);
    }
  }

 private:
  __device__ __forceinline__ static uint32_t lane() { return threadIdx.x % kWarpSize; }
  __device__ __forceinline__ static uint32_t warp() { return threadIdx.x / kWarpSize % 4; }

  __device__ __forceinline__ float* pair_at(int feature, int eight) {
    return &halves[feature / 2][4 * eight + feature % 2 * 2];
  }

  template <class Body>
  __device__ __forceinline__ void for_each_pair(Body body) {
#pragma unroll
    for (int i = 0; i < 4 * kEights; ++i) body(pair_at(i % 4, i / 4), i % 4, i / 4);
  }

  __device__ __forceinline__ static float2 own_tokens(const float* by_token, int eight) {
    return reinterpret_cast<const float2*>(by_token)[4 * eight + lane() % 4];
  }

  // The row that this lane names when its warp moves its four features of eight tokens.
  __device__ __forceinline__ static uint32_t own_row(const Staged& staged, int eight) {
    return staged.address(lane() % 8, lane() / 16 * 8 + warp() * 2 + lane() / 8 % 2) +
           8 * eight * ptx::kSwizzleBytes;
  }
};

}  // namespace ltx::gemm
