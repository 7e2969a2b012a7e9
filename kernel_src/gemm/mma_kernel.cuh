// GEMM with mma.sync: four warps of 64 x 64, and two stages.
#pragma once

#include "device/shared_tile.cuh"
#include "gemm/staged_epilogue.cuh"
#include "host/launch.cuh"
#include "ptx/pdl.cuh"

namespace ltx::gemm {
// Each arch's source needs kernels of its own, under its own symbols.
namespace {

constexpr int kMmaThreads = 4 * kWarpSize;

template <class T>
__global__ __launch_bounds__(kMmaThreads) void mma_linear(const __grid_constant__ Params p,
                                                          const __grid_constant__ TileScheduler scheduler,
                                                          const bool aligned) {
  using XTile = SharedTile<MmaTiles::kTileM, kTileK>;
  using WeightTile = SharedTile<kHalfN, kTileK>;
  constexpr int kRowTiles = 4;
  extern __shared__ __align__(128) char mma_memory[];
  const auto x_at = [&](int k_tile) {
    return XTile{ptx::shared_address(mma_memory) + k_tile % 2 * MmaTiles::kSharedBytes / 2};
  };
  const auto weights_at = [&](int k_tile, int half) {
    return WeightTile{x_at(k_tile).start + XTile::kBytes + half * WeightTile::kBytes};
  };

  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const int own_half = warp % 2, first_row = warp / 2 * 16 * kRowTiles;
  const Tile tile = scheduler.tile(p, blockIdx.x);
  const int k_tiles = ceil_div(p.k, kTileK);
  const auto load = [&](int k_tile) {
    const auto load_rows = [&](auto to, const Matrix& from, int first, int rows) {
      to.template load<kMmaThreads>(static_cast<const T*>(from.data) + first * from.stride + k_tile * kTileK,
                                    from.stride, rows - first, p.k - k_tile * kTileK);
    };
    load_rows(x_at(k_tile), p.x, tile.m_start, p.m);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Projection& projection = p.projections[tile.projection_of(p, half)];
      load_rows(weights_at(k_tile, half), projection.weight, tile.first_row_of(p, half), projection.n);
    }
    ptx::cp_async_commit();
  };
  ptx::pdl_wait();

  float acc[kRowTiles][kHalfN / 2] = {};
  load(0);
#pragma unroll 1
  for (int k_tile = 0; k_tile < k_tiles; ++k_tile) {
    ptx::cp_async_wait<0>();
    __syncthreads();
    if (k_tile + 1 < k_tiles) load(k_tile + 1);
    const uint32_t own = x_at(k_tile).address(first_row + lane % 16, lane / 16);
    const auto fragment = [&](int m, int k, uint32_t (&to)[4]) {
      ptx::ldmatrix(to, XTile::in_block(own, m, k));
    };
    warp_gemm_nt<T>(acc, fragment, weights_at(k_tile, own_half));
  }
  __syncthreads();

  auto& staged = *reinterpret_cast<StagedTile<T, MmaTiles::kTileM>*>(mma_memory);
#pragma unroll
  for (int n_fragment = 0; n_fragment < kHalfN / 8; ++n_fragment) {
    const int n_idx = 8 * n_fragment + lane % 4 * 2;
    const float2 bias{bias_of<T>(p, tile, own_half, n_idx), bias_of<T>(p, tile, own_half, n_idx + 1)};
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i) {
      const float* pair = &acc[i / 2][4 * n_fragment + i % 2 * 2];
      T* to = staged.at(first_row + 8 * i + lane / 4, own_half * kHalfN + n_idx);
      *reinterpret_cast<uint32_t*>(to) = pack_pair<T>(pair[0] + bias.x, pair[1] + bias.y);
    }
  }
  __syncthreads();
  staged.template finish<kMmaThreads>(p, tile, aligned);
}

template <class T>
Status launch_mma(const Params& p, Stream stream) {
  const TileScheduler scheduler(p, MmaTiles::kTileM, MmaTiles::kGroupTiles);
  const LaunchShape shape{dim3(scheduler.units()), dim3(kMmaThreads), MmaTiles::kSharedBytes};
  return launch<mma_linear<T>>(shape, stream, p, scheduler, has_aligned_outputs(p));
}

}  // namespace
}  // namespace ltx::gemm
