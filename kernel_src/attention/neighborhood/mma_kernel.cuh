// Neighbourhood attention with mma.sync. The next tile loads under this one's MMAs; the two fit Turing's 64
// KB.
#pragma once

#include "attention/neighborhood/tiles.cuh"
#include "device/dynamic_shared.cuh"
#include "device/shared_tile.cuh"
#include "host/launch.cuh"
#include "ptx/pdl.cuh"

namespace ltx::attention {
// Each arch's source needs kernels of its own, under its own symbols.
namespace {

using KeyBox = SharedTile<kTileKeys, kNeighborhoodHeadDim>;
constexpr int kNeighborhoodWarps = 6, kNeighborhoodRows = kNeighborhoodWarps * kWarpRows;

// Keys past the grid become zeros.
template <class T>
__device__ __forceinline__ void load_boxes(uint32_t stage, const NeighborhoodParams& p,
                                           const NeighborhoodWork& work, Point first) {
  const int chunk = threadIdx.x % KeyBox::kChunks;
  for (int row = threadIdx.x / KeyBox::kChunks; row < kTileKeys;
       row += kNeighborhoodWarps * kWarpSize / KeyBox::kChunks) {
    const Point key{first.t, first.h + row / kKeyW, first.w + row % kKeyW};
    const bool inside = key.h < p.grid.h && key.w < p.grid.w;
    const int token = inside ? token_at(p, key) : 0;
    const uint32_t to = KeyBox{stage}.address(row, chunk);
    ptx::cp_async(to, head_start<T>(p.k, work.sample, token, work.head) + 8 * chunk, inside);
    ptx::cp_async(to + KeyBox::kBytes, head_start<T>(p.v, work.sample, token, work.head) + 8 * chunk, inside);
  }
  ptx::cp_async_commit();
}

template <class T>
__global__ __launch_bounds__(kNeighborhoodWarps* kWarpSize, 2) void mma_neighborhood(
    const __grid_constant__ NeighborhoodParams p, const __grid_constant__ NeighborhoodScheduler scheduler) {
  const auto stage_of = [](int tile) -> uint32_t {
    return ptx::shared_address(dynamic_shared<char>()) + tile % 2 * 2 * KeyBox::kBytes;
  };
  const int warp = threadIdx.x / kWarpSize;
  const NeighborhoodWork work = scheduler.work(p, blockIdx.x);
  const int tiles = work.key_tiles(p, 0, kNeighborhoodRows).end;
  ptx::pdl_wait();

  Point next = work.first_key;
  load_boxes<T>(stage_of(0), p, work, next);
  uint32_t queries[kNeighborhoodHeadDim / 16][4];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const Point own = nearest_in_grid(p, work.query(warp * kWarpRows + thread_first_row() + 8 * row));
    const T* from = head_start<T>(p.q, work.sample, token_at(p, own), work.head) + thread_first_column();
#pragma unroll
    for (int i = 0; i < kNeighborhoodHeadDim / 8; ++i)
      queries[i / 2][i % 2 * 2 + row] = *reinterpret_cast<const uint32_t*>(from + 8 * i);
  }
  NeighborhoodRows<T, false> rows(p, work, warp);  // the lazy step would spill
  const auto query_fragment = [&](int, int step, uint32_t (&to)[4]) {
    memcpy(to, queries[step], sizeof(to));
  };
#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile) {
    const Point keys = next;
    work.advance(next);
    ptx::cp_async_wait<0>();
    __syncthreads();
    if (tile + 1 < tiles) load_boxes<T>(stage_of(tile + 1), p, work, next);
    if (tile < rows.tiles.begin || tile >= rows.tiles.end) continue;
    float scores[1][kTileKeys / 2] = {};
    uint32_t probs[1][kTileKeys / 4];
    warp_gemm_nt<T>(scores, query_fragment, KeyBox{stage_of(tile)});
    rows.step(scores[0], tile, keys, probs[0]);
    warp_gemm_nn<T>(rows.out, probs, KeyBox{stage_of(tile) + KeyBox::kBytes});
  }
  rows.store(work, warp);
}

template <class T>
Status launch_mma_neighborhood(const NeighborhoodParams& p, Stream stream) {
  const NeighborhoodScheduler scheduler(p, kNeighborhoodRows / kFrameQueries);
  const LaunchShape shape{dim3(scheduler.tiles()), dim3(kNeighborhoodWarps * kWarpSize), 4 * KeyBox::kBytes};
  return launch<mma_neighborhood<T>>(shape, stream, p, scheduler);
}

}  // namespace
}  // namespace ltx::attention
