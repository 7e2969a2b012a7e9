// The product with mma.sync: four warps of 64 tokens by 64 features, and two stages.
#pragma once

#include "device/shared_tile.cuh"
#include "gemm/staged_epilogue.cuh"
#include "host/launch.cuh"
#include "ptx/grid_dependency.cuh"

namespace ltx::gemm {
// Each arch's source needs kernels of its own, under its own symbols.
namespace {

constexpr int kMmaThreads = 4 * kWarpSize;

template <class T>
__global__ __launch_bounds__(kMmaThreads) void mma_linear(const __grid_constant__ Params p,
                                                          const __grid_constant__ Scheduler scheduler,
                                                          const bool aligned) {
  using TokenTile = SharedTile<MmaTiles::kTokens, kTileDepth>;
  using WeightTile = SharedTile<kHalfFeatures, kTileDepth>;
  constexpr int kRowTiles = 4;
  extern __shared__ __align__(128) char mma_memory[];
  const auto x_at = [&](int step) {
    return TokenTile{ptx::shared_address(mma_memory) + step % 2 * MmaTiles::kSharedBytes / 2};
  };
  const auto weights_at = [&](int step, int half) {
    return WeightTile{x_at(step).start + TokenTile::kBytes + half * WeightTile::kBytes};
  };

  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const int own_half = warp % 2, first_row = warp / 2 * 16 * kRowTiles;
  const Tile tile = scheduler.tile(p, blockIdx.x);
  const int steps = ceil_div(p.depth, kTileDepth);
  const auto load = [&](int step) {
    const auto load_rows = [&](auto to, const Matrix& from, int first, int rows) {
      to.template load<kMmaThreads>(
          static_cast<const T*>(from.data) + first * from.stride + step * kTileDepth, from.stride,
          rows - first, p.depth - step * kTileDepth);
    };
    load_rows(x_at(step), p.x, tile.first_token, p.tokens);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Projection& projection = p.projections[tile.projection_of(p, half)];
      load_rows(weights_at(step, half), projection.weight, tile.first_row_of(p, half), projection.features);
    }
    ptx::commit_copies();
  };
  ptx::wait_for_prior_grid();

  float sums[kRowTiles][kHalfFeatures / 2] = {};
  load(0);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    ptx::wait_for_copies<0>();
    __syncthreads();
    if (step + 1 < steps) load(step + 1);
    const uint32_t own = x_at(step).address(first_row + lane % 16, lane / 16);
    const auto fragment = [&](int m, int k, uint32_t (&to)[4]) {
      ptx::load_matrices(to, TokenTile::in_block(own, m, k));
    };
    multiply_by_rows<T>(sums, fragment, weights_at(step, own_half));
  }
  __syncthreads();

  auto& staged = *reinterpret_cast<StagedTile<T, MmaTiles::kTokens>*>(mma_memory);
#pragma unroll
  for (int eight = 0; eight < kHalfFeatures / 8; ++eight) {
    const int feature = 8 * eight + lane % 4 * 2;
    const float2 bias{bias_of<T>(p, tile, own_half, feature), bias_of<T>(p, tile, own_half, feature + 1)};
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i) {
      const float* pair = &sums[i / 2][4 * eight + i % 2 * 2];
      T* to = staged.at(first_row + 8 * i + lane / 4, own_half * kHalfFeatures + feature);
      *reinterpret_cast<uint32_t*>(to) = pack_pair<T>(pair[0] + bias.x, pair[1] + bias.y);
    }
  }
  __syncthreads();
  staged.template finish<kMmaThreads>(p, tile, aligned);
}

template <class T>
Status launch_mma(const Params& p, Stream stream) {
  const Scheduler scheduler(p, MmaTiles::kTokens, MmaTiles::kGroupTiles);
  const LaunchShape shape{dim3(scheduler.units()), dim3(kMmaThreads), MmaTiles::kSharedBytes};
  return launch<mma_linear<T>>(shape, stream, p, scheduler, has_aligned_outputs(p));
}

}  // namespace
}  // namespace ltx::gemm
