// GEMMs that are as narrow as an adapter's rank, on Hopper. They wait for memory: the wide operand is read
// once, and a cluster splits K until the whole card is loading. One launch takes several.
#pragma once

#include "device/pipeline.cuh"
#include "device/split_sum.cuh"
#include "device/swizzled_shared.cuh"
#include "device/swizzled_tile.cuh"
#include "gemm/tensor_maps.cuh"

#include "ptx/cluster.cuh"
#include "ptx/pdl.cuh"

namespace ltx::gemm {

struct ThinMaps {
  CUtensorMap wides[kMaxThinGemms], thins[kMaxThinGemms];
};

struct ThinTile {
  int gemm, row, column;  // the column counts from the vector that holds the GEMM's first
};

__device__ __forceinline__ ThinTile thin_tile(const ThinParams& p, int unit) {
  int gemm = 0;
  while (unit >= ThinTiles::units(p.gemms[gemm])) unit -= ThinTiles::units(p.gemms[gemm++]);
  const int across = ThinTiles::column_tiles(p.gemms[gemm]);
  return {gemm, unit / across * ThinTiles::kRows, unit % across * ThinTiles::kColumns};
}

template <class T, bool kTransposedWides>
struct ThinLinear {
  static constexpr int kStages = ThinTiles::kStages, kFragments = ThinTiles::kColumns / 8;
  static constexpr int kThreads = kConsumerThreads + kWarpSize;
  static constexpr int kHalfRows = ThinTiles::kRows / 2;  // a warpgroup's
  static_assert(kHalfRows == kTileK, "the wide operand's box serves both layouts");

  struct Stage {
    SwizzledTile<kHalfRows, kTileK> wide[2];
    SwizzledTile<kTileK, ThinTiles::kColumns> thin;
  };

  struct Shared {
    union {
      Stage stages[kStages];
      SplitInbox<kFragments, kConsumerThreads, kMaxSplits> inbox;
    };
    Pipeline<kStages> pipeline;
    uint64_t inbox_full;
  };
  static_assert(offsetof(Shared, inbox_full) + sizeof(uint64_t) <= ThinTiles::kSharedBytes);

  const ThinParams& p;
  const ThinMaps& maps;
  const uint32_t splits;
  Shared& shared;
  const uint32_t split = blockIdx.x % splits;
  const ThinTile tile = thin_tile(p, blockIdx.x / splits);
  const ThinGemm& gemm = p.gemms[tile.gemm];
  const int first_k_tile = ceil_div(gemm.k, kTileK) * split / splits;
  const int end_k_tile = ceil_div(gemm.k, kTileK) * (split + 1) / splits;

  // One thread.
  __device__ __forceinline__ void produce() const {
    PipelineState<kStages> state;
#pragma unroll 1
    for (int k = first_k_tile * kTileK; k < end_k_tile * kTileK; k += kTileK, state.advance()) {
      const Stage& stage = shared.stages[state.stage];
      const uint32_t full = shared.pipeline.producer_acquire(state);
      ptx::mbarrier_arrive_expect_tx(full, sizeof(Stage));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = tile.row + half * kHalfRows;
        const int4 box = kTransposedWides ? int4{row, k, 0, 0} : int4{k, row, 0, 0};
        ptx::tma_load(stage.wide[half].address(), maps.wides[tile.gemm], box, full);
      }
      ptx::tma_load(stage.thin.address(), maps.thins[tile.gemm], {tile.column, k, 0, 0}, full);
    }
  }

  __device__ __forceinline__ void consume(int warp) const {
    float acc[4 * kFragments] = {};
    mainloop(acc, warp / 4);
    ptx::cluster_sync();  // no block reads its stages any more

    const int first_column = tile.column - ThinTiles::skipped_columns(gemm), lane = threadIdx.x % kWarpSize;
    const int row = tile.row + 16 * warp + lane / 4, column = first_column + lane % 4 * 2;
    const float scale = gemm.scale * (gemm.device_scale ? *gemm.device_scale : 1.0f);
    const int used = min(kFragments, ceil_div(gemm.columns - first_column, 8));
    if (splits == 1) {
#pragma unroll
      for (int fragment = 0; fragment < kFragments; ++fragment)
        store(acc + 4 * fragment, scale, row, column + 8 * fragment);
      return;
    }
    const FragmentShare share{split, splits, used};
    shared.inbox.exchange(acc, share, ptx::shared_address(&shared.inbox_full));
    for (int nth = 0; nth < share.count; ++nth)
      store(shared.inbox.total(nth, splits).values, scale, row, column + 8 * (share.first + nth));
  }

 private:
  __device__ __forceinline__ void mainloop(float (&acc)[4 * kFragments], int half) const {
    ptx::fence_operand(acc);
    PipelineState<kStages> state;
#pragma unroll 1
    for (int k_tile = first_k_tile; k_tile < end_k_tile; ++k_tile, state.advance()) {
      const Stage& stage = shared.stages[state.stage];
      const auto wide = ptx::WgmmaDescriptor::at(stage.wide[half].address());
      const auto thin = ptx::WgmmaDescriptor::at(stage.thin.address());
      shared.pipeline.consumer_wait(state);
      ptx::wgmma_fence();
#pragma unroll
      for (int k = 0; k < kTileK / 16; ++k) {
        ptx::wgmma<T, true, kTransposedWides>(acc, wide + stage.wide[0].step_bytes(k, kTransposedWides),
                                              thin + stage.thin.step_bytes(k, true), true);
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>();  // a stage that is loading again is worth more here than busy tensor cores
      shared.pipeline.consumer_release(state);
    }
    ptx::fence_operand(acc);
  }

  // A thread's part of a fragment: two neighbouring columns of two rows, eight apart.
  __device__ __forceinline__ void store(const float* sums, float scale, int first_row,
                                        int first_column) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = first_row + i / 2 * 8, column = first_column + i % 2;
      if (row >= gemm.rows || column < 0 || column >= gemm.columns) continue;
      const int64_t at = row * gemm.row_stride + column * gemm.column_stride;
      if (gemm.is_fp32) {
        static_cast<float*>(gemm.out)[at] = sums[i] * scale;
      } else {
        static_cast<T*>(gemm.out)[at] = sums[i] * scale;
      }
    }
  }
};

template <class Block>
__global__ __launch_bounds__(Block::kThreads,
                             ThinTiles::kBlocks) void thin_linear(const __grid_constant__ ThinParams p,
                                                                  const __grid_constant__ ThinMaps maps,
                                                                  const uint32_t splits) {
  const Block block{p, maps, splits, swizzled_shared<typename Block::Shared>()};
  const int warp =
      __shfl_sync(kFullWarp, threadIdx.x / kWarpSize, 0);  // tells the compiler that it is uniform

  ptx::pdl_launch_dependents();
  if (threadIdx.x == 0) {
    for (const CUtensorMap* map : {maps.wides, maps.thins}) ptx::prefetch_tensor_map(map[block.tile.gemm]);
    block.shared.pipeline.init(1, kConsumerWarps);
    ptx::mbarrier_init(ptx::shared_address(&block.shared.inbox_full), 1);
    ptx::fence_barrier_init();
  }
  __syncthreads();
  ptx::pdl_wait();

  if (warp < kConsumerWarps) return block.consume(warp);
  if (threadIdx.x == kConsumerThreads) block.produce();
  ptx::cluster_sync();
}

template <class T, bool kTransposedWides>
Status launch_thin(const ThinParams& p, uint32_t splits, Stream stream) {
  using Block = ThinLinear<T, kTransposedWides>;
  ThinMaps maps;
  for (int i = 0; i < p.count; ++i) {
    const ThinGemm& each = p.gemms[i];
    const int skipped = ThinTiles::skipped_columns(each);  // TMA starts at a whole vector
    const Matrix thin{static_cast<const T*>(each.thin.data) + each.first_column - skipped, each.thin.stride};
    Status status = kTransposedWides ? make_matrix_map(&maps.wides[i], each.wide, each.k, each.rows, kTileK)
                                     : make_matrix_map(&maps.wides[i], each.wide, each.rows, each.k, kTileK);
    if (status.ok()) status = make_matrix_map(&maps.thins[i], thin, each.k, skipped + each.columns, kTileK);
    if (!status.ok()) return status;
  }
  const LaunchShape shape{dim3(ThinTiles::units(p) * splits), dim3(Block::kThreads), ThinTiles::kSharedBytes,
                          splits};
  return launch<thin_linear<Block>>(shape, stream, p, maps, splits);
}

}  // namespace ltx::gemm
