// GEMM on Hopper for an M with too few tiles to fill the card. It computes W x^T, so one tile holds up to 256
// tokens, and the weights are read once. Adapters are further K tiles.
//
// The blocks of a cluster split K, and then share out the tile's rows: see split_sum.cuh.
#pragma once

#include "device/pipeline.cuh"
#include "device/reduce.cuh"
#include "device/split_sum.cuh"
#include "device/swizzled_shared.cuh"
#include "device/swizzled_tile.cuh"
#include "gemm/lora.cuh"
#include "gemm/staged_epilogue.cuh"
#include "gemm/tensor_maps.cuh"
#include "ptx/cluster.cuh"
#include "ptx/pdl.cuh"

namespace ltx::gemm {

template <class T, class Tiles>
struct SplitLinear {
  static constexpr int kTileM = Tiles::kTileM, kStages = Tiles::kStages;
  static constexpr int kFragments = kTileM / 8;  // of eight rows, in which a thread has four accumulators
  static constexpr int kThreads = kConsumerThreads + kWarpSize;

  struct Stage {
    SwizzledTile<kHalfN, kTileK> weights[2];
    SwizzledTile<kTileM, kTileK> x;
  };

  struct Results {
    StagedTile<T, kTileM> staged;
    SplitInbox<kFragments, kConsumerThreads, kMaxSplits> inbox;
  };

  struct Shared {
    union {
      Stage stages[kStages];
      Results results;
    };
    Pipeline<kStages> pipeline;
    uint64_t inbox_full;
  };
  static_assert(offsetof(Shared, inbox_full) + sizeof(uint64_t) <= Tiles::kSharedBytes);

  const Params& p;
  const TensorMaps& maps;
  const LoraTiles& lora;
  const TileScheduler& scheduler;
  const uint32_t splits;
  Shared& shared;
  const uint32_t split = blockIdx.x % splits;
  const Tile tile = scheduler.tile(p, blockIdx.x / splits);
  const int base_k_tiles = ceil_div(p.k, kTileK);
  const int first_k_tile = (base_k_tiles + lora.k_tiles) * split / splits;
  const int end_k_tile = (base_k_tiles + lora.k_tiles) * (split + 1) / splits;

  // One thread. A half past the end of N is left as it is.
  __device__ __forceinline__ void produce() const {
    const int halves = 1 + tile.has_rows(p, 1);
    PipelineState<kStages> state;
#pragma unroll 1
    for (int k_tile = first_k_tile; k_tile < end_k_tile; ++k_tile, state.advance()) {
      const bool is_lora = k_tile >= base_k_tiles;
      const int column = (k_tile - is_lora * base_k_tiles) * kTileK;
      const Stage& stage = shared.stages[state.stage];
      const uint32_t full = shared.pipeline.producer_acquire(state);
      ptx::mbarrier_arrive_expect_tx(full, sizeof(Stage::x) + halves * sizeof(Stage::weights[0]));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (half == halves) break;
        const int projection = tile.projection_of(p, half);
        const CUtensorMap& weights = is_lora ? lora.weight : maps.weights[projection];
        const int4 box{column + is_lora * lora.weight_columns[projection],
                       tile.first_row_of(p, half) + is_lora * lora.weight_rows[projection], 0, 0};
        p.m <= kTileM ? ptx::tma_load_once(stage.weights[half].address(), weights, box, full)
                      : ptx::tma_load(stage.weights[half].address(), weights, box, full);
      }
      ptx::tma_load(stage.x.address(), is_lora ? lora.x : maps.x,
                    {column + is_lora * lora.x_columns[tile.output], tile.m_start, 0, 0}, full);
    }
  }

  // A warpgroup takes one half of the tile.
  __device__ __forceinline__ void consume(int warp) const {
    const int half = warp / 4, lane = threadIdx.x % kWarpSize, first_n = warp % 4 * 16;
    const float bias[2] = {bias_of<T>(p, tile, half, first_n + lane / 4),
                           bias_of<T>(p, tile, half, first_n + lane / 4 + 8)};
    const auto stage = [&](int fragment, const float* sums) {
      const uint32_t words[2] = {pack_pair<T>(sums[0] + bias[0], sums[1] + bias[0]),
                                 pack_pair<T>(sums[2] + bias[1], sums[3] + bias[1])};
      ptx::stmatrix_trans(ptx::shared_address(shared.results.staged.at(8 * fragment + lane % 8,
                                                                       half * kHalfN + first_n + (lane & 8))),
                          words);
    };

    float acc[kTileM / 2] = {};
    mainloop(acc, half);
    ptx::cluster_sync();  // no block reads its stages any more
    Tile own = tile;
    int fragments = kFragments;
    if (splits == 1) {
#pragma unroll
      for (int fragment = 0; fragment < kFragments; ++fragment) stage(fragment, acc + 4 * fragment);
    } else {
      const FragmentShare share{split, splits, min(kFragments, ceil_div(p.m - tile.m_start, 8))};
      fragments = share.count;
      own.m_start += 8 * share.first;
      shared.results.inbox.exchange(acc, share, ptx::shared_address(&shared.inbox_full));
#pragma unroll 2
      for (int fragment = 0; fragment < fragments; ++fragment)
        stage(fragment, shared.results.inbox.total(fragment, splits).values);
    }
    ptx::named_barrier_sync(1, kConsumerThreads);
    shared.results.staged.template finish<kConsumerThreads>(p, own, true, 8 * fragments);
  }

 private:
  __device__ __forceinline__ void mainloop(float (&acc)[kTileM / 2], int half) const {
    ptx::fence_operand(acc);
    PipelineState<kStages> state, previous;
#pragma unroll 1
    for (int k_tile = first_k_tile; k_tile < end_k_tile; ++k_tile, previous = state, state.advance()) {
      const Stage& stage = shared.stages[state.stage];
      const auto weights = ptx::WgmmaDescriptor::at(stage.weights[half].address());
      const auto x = ptx::WgmmaDescriptor::at(stage.x.address());
      shared.pipeline.consumer_wait(state);
      ptx::wgmma_fence();
#pragma unroll
      for (int k = 0; k < kTileK / 16; ++k)
        ptx::wgmma<T>(acc, weights + stage.x.step_bytes(k), x + stage.x.step_bytes(k), true);
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      if (k_tile > first_k_tile) shared.pipeline.consumer_release(previous);
    }
    ptx::wgmma_wait<0>();
    ptx::fence_operand(acc);
  }
};

template <class T, class Tiles>
__global__ __launch_bounds__(SplitLinear<T, Tiles>::kThreads,
                             1) void split_linear(const __grid_constant__ Params p,
                                                  const __grid_constant__ TensorMaps maps,
                                                  const __grid_constant__ LoraTiles lora,
                                                  const __grid_constant__ TileScheduler scheduler,
                                                  const uint32_t splits) {
  using Block = SplitLinear<T, Tiles>;
  const Block block{p, maps, lora, scheduler, splits, swizzled_shared<typename Block::Shared>()};
  const int warp =
      __shfl_sync(kFullWarp, threadIdx.x / kWarpSize, 0);  // tells the compiler that it is uniform

  ptx::pdl_launch_dependents();
  if (threadIdx.x == 0) {
    ptx::prefetch_tensor_map(maps.x);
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

template <class T, class Tiles>
Status launch_split(const Params& p, uint32_t splits, Stream stream) {
  TensorMaps maps;
  LoraTiles lora;
  Status status = make_maps(&maps, p, {Tiles::kTileM, kHalfN, 0});
  if (status.ok()) status = lora.describe(p, Tiles::kTileM);
  if (!status.ok()) return status;
  const TileScheduler scheduler(p, Tiles::kTileM, Tiles::kGroupTiles);
  const LaunchShape shape{dim3(scheduler.units() * splits), dim3(SplitLinear<T, Tiles>::kThreads),
                          Tiles::kSharedBytes, splits};
  return launch<split_linear<T, Tiles>>(shape, stream, p, maps, lora, scheduler, splits);
}

}  // namespace ltx::gemm
