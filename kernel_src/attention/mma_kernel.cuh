// Attention with mma.sync. A tile's values load under its scores, and the next keys under its softmax.
#pragma once

#include "attention/scheduler.cuh"
#include "attention/softmax.cuh"
#include "attention/tiles.h"
#include "device/shared_tile.cuh"
#include "host/launch.cuh"
#include "ptx/grid_dependency.cuh"

namespace ltx::attention {
// Each arch's source needs kernels of its own, under its own symbols.
namespace {

template <class T, class Tiles, bool kMasked>
__global__ __launch_bounds__(Tiles::kWarps* kWarpSize) void mma_attention(
    const __grid_constant__ Params p, const __grid_constant__ Scheduler scheduler) {
  constexpr int D = Tiles::kHeadSize, M = Tiles::kRowTiles, kKeys = Tiles::kKeys;
  constexpr int kThreads = Tiles::kWarps * kWarpSize;
  extern __shared__ __align__(128) char mma_memory[];
  const SharedTile<Tiles::kWarps * M * kWarpRows, D> q{ptx::shared_address(mma_memory)};
  const SharedTile<kKeys, D> k{q.start + q.kBytes}, v{k.start + k.kBytes};

  const int lane = threadIdx.x % kWarpSize;
  const int first_row = threadIdx.x / kWarpSize * M * kWarpRows;
  const Work work = scheduler.work(blockIdx.x);
  const int first_query = work.queries.begin + first_row;
  ptx::wait_for_prior_grid();

  const Keys keys(p, work.sample);
  const Range tiles = keys.tiles_seen_by<kKeys>(work.queries);
  const auto load = [&](SharedTile<kKeys, D> to, const Heads& from, int tile) {
    to.template load<kThreads>(head_start<T>(from, work.sample, tile * kKeys, work.kv_head),
                               from.token_stride, keys.length - tile * kKeys, p.head_size);
    ptx::commit_copies();
  };
  q.template load<kThreads>(head_start<T>(p.q, work.sample, work.queries.begin, work.head), p.q.token_stride,
                            work.queries.end - work.queries.begin, p.head_size);
  load(k, p.k, tiles.end - 1);

  const uint32_t own_queries = q.address(first_row + lane % 16, lane / 16);
  const auto query_fragment = [&](int m, int step, uint32_t (&to)[4]) {
    ptx::load_matrices(to, q.in_block(own_queries, m, step));
  };
  const ScoreScale scale(p, kMasked);
  Softmax<T> softmax[M];
  float out[M][D / 2] = {};

#pragma unroll 1
  for (int tile = tiles.end - 1; tile >= tiles.begin; --tile) {
    ptx::wait_for_copies<0>();
    __syncthreads();
    load(v, p.v, tile);
    float scores[M][kKeys / 2] = {};
    multiply_by_rows<T>(scores, query_fragment, k);
    ptx::wait_for_copies<0>();
    __syncthreads();
    if (tile > tiles.begin) load(k, p.k, tile - 1);

    const bool at_edge =
        !keys.all_see_all({first_query, first_query + M * kWarpRows}, {tile * kKeys, (tile + 1) * kKeys});
    uint32_t weights[M][kKeys / 4];
#pragma unroll
    for (int m = 0; m < M; ++m) {
      const int query = first_query + m * kWarpRows + thread_first_row();
      if constexpr (kMasked) {
        const auto row = [&](int at) {
          return MaskRow(p.mask, work.sample, work.head, min(at, p.queries - 1));
        };
        add_mask(scores[m], p, tile * kKeys, row(query), row(query + 8));
      }
      if (at_edge) hide_unseen(scores[m], tile * kKeys, keys.seen_by(query), keys.seen_by(query + 8));
    }
#pragma unroll
    for (int m = 0; m < M; ++m) {
      softmax[m].step(scores[m], scale, weights[m]).apply(out[m]);
    }
    multiply_by_columns<T>(out, weights, v);
  }

  // Through the warp's own rows of the query tile, which turns pairs of values into 16-byte stores.
  const auto at = [&](int row, int chunk) {
    return mma_memory + (q.address(first_row + row, chunk) - q.start);
  };
  __syncwarp();
#pragma unroll
  for (int m = 0; m < M; ++m) {
    softmax[m].finish().apply(out[m]);
    softmax[m].write_lse_rows(p, work.sample, work.head, first_query + m * kWarpRows + thread_first_row(),
                              scale);
#pragma unroll
    for (int i = 0; i < D / 2; i += 2) {
      char* chunk = at(m * kWarpRows + 8 * row_of(i) + thread_first_row(), column_of(i) / 8);
      reinterpret_cast<uint32_t*>(chunk)[lane % 4] = pack_pair<T>(out[m][i], out[m][i + 1]);
    }
  }
  __syncwarp();
  const int chunk = lane % q.kChunks;
#pragma unroll 4
  for (int row = lane / q.kChunks; row < M * kWarpRows; row += kWarpSize / q.kChunks) {
    T* to = static_cast<T*>(p.out) + output_row(p, work.sample, first_query + row, work.head) * p.head_size;
    ptx::store_global(to + 8 * chunk, *reinterpret_cast<const uint4*>(at(row, chunk)),
                      first_query + row < p.queries && 8 * chunk < p.head_size);
  }
}

template <class T, class Tiles, bool kMasked>
Status launch_mma(const Params& p, const DeviceFacts& device, Stream stream) {
  const Scheduler scheduler(p, Tiles::kWarps * Tiles::kRowTiles * kWarpRows, device);
  const LaunchShape shape{dim3(scheduler.tiles()), dim3(Tiles::kWarps * kWarpSize),
                          mma_shared_bytes<Tiles>()};
  return launch<mma_attention<T, Tiles, kMasked>>(shape, stream, p, scheduler);
}

}  // namespace
}  // namespace ltx::attention
