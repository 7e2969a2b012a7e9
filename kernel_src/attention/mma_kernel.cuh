// Attention with mma.sync. A tile's values load under its scores, and the next keys under its softmax.
#pragma once

#include "attention/softmax.cuh"
#include "attention/tile_scheduler.cuh"
#include "attention/tiles.h"
#include "device/shared_tile.cuh"
#include "host/launch.cuh"
#include "ptx/pdl.cuh"

namespace ltx::attention {
// Each arch's source needs kernels of its own, under its own symbols.
namespace {

// Unless kScalesFirst, it scales inside the softmax; for huge scores that is wrong, and it returns false.
template <class T, class Tiles, bool kMasked, bool kScalesFirst>
__device__ __forceinline__ bool attend(const Params& p, const TileScheduler& scheduler) {
  constexpr int D = Tiles::kHeadDim, M = Tiles::kRowTiles, kBlockN = Tiles::kBlockN;
  constexpr int kThreads = Tiles::kWarps * kWarpSize;
  extern __shared__ __align__(128) char mma_memory[];
  const SharedTile<Tiles::kWarps * M * kWarpRows, D> q{ptx::shared_address(mma_memory)};
  const SharedTile<kBlockN, D> k{q.start + q.kBytes}, v{k.start + k.kBytes};

  const int lane = threadIdx.x % kWarpSize;
  const int first_row = threadIdx.x / kWarpSize * M * kWarpRows;
  const WorkTile work = scheduler.work(blockIdx.x);
  const int first_query = work.queries.begin + first_row;
  ptx::pdl_wait();

  const SeqlenInfo keys(p, work.sample);
  const Range tiles = keys.n_block_range<kBlockN>(work.queries);
  const auto load = [&](SharedTile<kBlockN, D> to, const Heads& from, int tile) {
    to.template load<kThreads>(head_start<T>(from, work.sample, tile * kBlockN, work.kv_head),
                               from.token_stride, keys.length - tile * kBlockN, p.head_dim);
    ptx::cp_async_commit();
  };
  q.template load<kThreads>(head_start<T>(p.q, work.sample, work.queries.begin, work.head), p.q.token_stride,
                            work.queries.end - work.queries.begin, p.head_dim);
  load(k, p.k, tiles.end - 1);

  const uint32_t own_queries = q.address(first_row + lane % 16, lane / 16);
  const auto query_fragment = [&](int m, int step, uint32_t (&to)[4]) {
    ptx::ldmatrix(to, q.in_block(own_queries, m, step));
  };
  const UniformScale scale{kScalesFirst ? 1.0f : p.scale.usual};
  Softmax<T> softmax[M];
  float out[M][D / 2] = {};

#pragma unroll 1
  for (int tile = tiles.end - 1; tile >= tiles.begin; --tile) {
    ptx::cp_async_wait<0>();
    __syncthreads();
    load(v, p.v, tile);
    float scores[M][kBlockN / 2] = {};
    warp_gemm_nt<T>(scores, query_fragment, k);
    ptx::cp_async_wait<0>();
    __syncthreads();
    if (tile > tiles.begin) load(k, p.k, tile - 1);

    const bool at_edge =
        !keys.is_unmasked({first_query, first_query + M * kWarpRows}, {tile * kBlockN, (tile + 1) * kBlockN});
    uint32_t probs[M][kBlockN / 4];
#pragma unroll
    for (int m = 0; m < M; ++m) {
      const int query = first_query + m * kWarpRows + thread_first_row();
      if (kMasked && p.softcap != 0.0f) apply_softcap(scores[m], p.softcap);
      if (kMasked && p.mask.data) {
        const auto row = [&](int at) {
          return MaskRow(p.mask, work.sample, work.head, min(at, p.seqlen_q - 1));
        };
        add_mask(scores[m], p, tile * kBlockN, row(query), row(query + 8));
      } else if constexpr (kScalesFirst) {
        RowFactors{{p.scale.usual, p.scale.usual}}.apply(scores[m]);
      }
      if (at_edge) mask_outside(scores[m], tile * kBlockN, keys.key_range(query), keys.key_range(query + 8));
    }
#pragma unroll
    for (int m = 0; m < M; ++m) {
      softmax[m].step(scores[m], scale, probs[m]).apply(out[m]);
    }
    warp_gemm_nn<T>(out, probs, v);
  }

  // Through the warp's own rows of the query tile, which turns pairs of values into 16-byte stores.
  const auto at = [&](int row, int chunk) {
    return mma_memory + (q.address(first_row + row, chunk) - q.start);
  };
  __syncwarp();
#pragma unroll
  for (int m = 0; m < M; ++m) {
    softmax[m].finalize().apply(out[m]);
    softmax[m].write_lse_rows(p, work.sample, work.head, first_query + m * kWarpRows + thread_first_row(),
                              ScoreScale(p, true));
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
    T* to = static_cast<T*>(p.out) + output_row(p, work.sample, first_query + row, work.head) * p.head_dim;
    ptx::store_global(to + 8 * chunk, *reinterpret_cast<const uint4*>(at(row, chunk)),
                      first_query + row < p.seqlen_q && 8 * chunk < p.head_dim);
  }
  static_assert(M <= 2);
  return kScalesFirst || !__syncthreads_or(softmax[0].has_huge_max() || softmax[M - 1].has_huge_max());
}

// Inlined, it would keep values alive through the usual main loop, which has no register to spare.
template <class T, class Tiles>
__device__ __noinline__ void attend_to_huge_scores(const Params& p, const TileScheduler& scheduler) {
  attend<T, Tiles, false, true>(p, scheduler);
}

template <class T, class Tiles, bool kMasked>
__global__ __launch_bounds__(Tiles::kWarps* kWarpSize) void mma_attention(
    const __grid_constant__ Params p, const __grid_constant__ TileScheduler scheduler) {
  if constexpr (kMasked) {
    attend<T, Tiles, true, true>(p, scheduler);
  } else if (!attend<T, Tiles, false, false>(p, scheduler)) {
    attend_to_huge_scores<T, Tiles>(p, scheduler);
  }
}

template <class T, class Tiles, bool kMasked>
Status launch_mma(const Params& p, const DeviceFacts& device, Stream stream) {
  const TileScheduler scheduler(p, Tiles::kWarps * Tiles::kRowTiles * kWarpRows, device);
  const LaunchShape shape{dim3(scheduler.tiles()), dim3(Tiles::kWarps * kWarpSize),
                          mma_shared_bytes<Tiles>()};
  return launch<mma_attention<T, Tiles, kMasked>>(shape, stream, p, scheduler);
}

}  // namespace
}  // namespace ltx::attention
