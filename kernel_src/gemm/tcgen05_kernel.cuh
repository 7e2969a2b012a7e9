// GEMM on sm_100: persistent, with the two blocks of a cluster working as one. Each loads its own tile of
// weights and half of x, and one thread of the first block issues the MMAs of both. Tensor memory holds two
// accumulator tiles, so each epilogue runs under the next main loop.
//
// Like Hopper's it computes W x^T. The MMA's shape is a run-time operand here, so one kernel takes any tile M
// that is a multiple of 16, and the last tile is no larger than it has to be.
#pragma once

#include "device/swizzled_shared.cuh"
#include "gemm/tcgen05_epilogue.cuh"
#include "ptx/dsmem.cuh"
#include "ptx/pdl.cuh"

namespace ltx::gemm {

template <class T>
struct Tcgen05Linear {
  using Tiles = Tcgen05Tiles;
  using EpilogueGroup = Tcgen05EpilogueGroup<T>;
  static constexpr int kPair = Tiles::kPair, kEpilogueGroups = Tiles::kEpilogueGroups,
                       kStages = Tiles::kStages;
  static constexpr int kAccStages = ptx::kTmemColumns / Tiles::kMaxTileM;
  static constexpr int kWeightRows = 16;  // of a box; see load_weights()

  // The first warp of each role. The epilogue's warpgroups come before them.
  static constexpr int kEpilogueLoaders = 4 * kEpilogueGroups,
                       kEpilogueStorers = kEpilogueLoaders + kEpilogueGroups;
  static constexpr int kWeightLoaders = kEpilogueStorers + kEpilogueGroups, kXLoader = kWeightLoaders + 2;
  static constexpr int kMmaWarp = kXLoader + 1;
  static constexpr int kThreads = (kMmaWarp + 1) * kWarpSize;

  struct Stage {
    SwizzledTile<kTileN, kTileK> weights;
    SwizzledTile<Tiles::kMaxTileM / kPair, kTileK> x;
  };

  // The MMA warp waits in the first block for what both have done, and its arrivals reach both.
  struct Shared {
    Stage stages[kStages];
    typename EpilogueGroup::Slot slots[kEpilogueGroups][EpilogueGroup::kSlots];
    typename EpilogueGroup::Barriers epilogue_barriers[kEpilogueGroups];
    Pipeline<kStages> pipeline;
    Pipeline<kAccStages> acc_pipeline;
    TensorMemory<kPair> tmem;
  };
  static_assert(offsetof(Shared, tmem) + sizeof(Shared::tmem) <= Tiles::kSharedBytes);

  const Params& p;
  const TensorMaps& maps;
  const TileScheduler& scheduler;
  const int tile_m;
  Shared& shared;
  const int rank = blockIdx.x % kPair;
  const int k_tiles = ceil_div(p.k, kTileK);

  __device__ __forceinline__ void init_barriers() const {
    for (auto& each : shared.epilogue_barriers) each.init();
    shared.pipeline.init(1, 1);
    shared.acc_pipeline.init(1, kPair * 4 * kEpilogueGroups);
    ptx::fence_barrier_init();
  }

  __device__ __forceinline__ void run_role(int warp, uint32_t tmem) const {
    if (warp < kEpilogueLoaders) return finish(epilogue_group(warp / 4), tmem);
    if (!ptx::elect_one()) return;
    if (warp < kWeightLoaders) {
      EpilogueGroup own = epilogue_group(warp % kEpilogueGroups);
      for_each_tile([&](const Tile& tile, int rows) {
        warp < kEpilogueStorers ? own.load(tile, rows) : own.store(tile, rows);
      });
    } else if (warp < kXLoader) {
      load_weights(warp - kWeightLoaders);
    } else if (warp == kXLoader) {
      load_x();
    } else if (rank == 0) {
      issue_mma(tmem);
    }
  }

 private:
  __device__ __forceinline__ EpilogueGroup epilogue_group(int number) const {
    return {p, maps, shared.slots[number], shared.epilogue_barriers[number], number};
  }

  // Calls body(tile, its rows, rounded up to whole subtiles).
  template <class Body>
  __device__ __forceinline__ void for_each_tile(Body body) const {
#pragma unroll 1
    for (uint32_t unit = blockIdx.x / kPair; unit < scheduler.units(); unit += gridDim.x / kPair) {
      const Tile tile = scheduler.tile(p, unit, rank);
      body(tile, min(tile_m, round_up(p.m - tile.m_start, +Tiles::kSubtileM)));
    }
  }

  // A warp reads only its own 32 lanes of the accumulator, and a GLU needs both halves in one thread. So the
  // halves are interleaved, 16 rows at a time, which also gives each warp the columns that it has on Hopper.
  __device__ __forceinline__ void load_weights(int half) const {
    PipelineState<kStages> state;
    for_each_tile([&](const Tile& tile, int) {
      const CUtensorMap& map = maps.weights[tile.projection_of(p, half)];
      const int first_row = tile.first_row_of(p, half);
#pragma unroll 1
      for (int k_tile = 0; k_tile < k_tiles; ++k_tile, state.advance()) {
        const uint32_t full = ptx::mapa(shared.pipeline.producer_acquire(state), 0);
#pragma unroll
        for (int row = 0; row < kHalfN; row += kWeightRows) {
          ptx::tma_load_2sm(shared.stages[state.stage].weights.address(2 * row + half * kWeightRows, 0), map,
                            {k_tile * kTileK, first_row + row, 0, 0}, full);
        }
      }
    });
  }

  __device__ __forceinline__ void load_x() const {
    const uint32_t pair_bytes = (kPair * kTileN + tile_m) * ptx::kSwizzleBytes;
    PipelineState<kStages> state;
    for_each_tile([&](const Tile& tile, int rows) {
      const int first_row = tile.m_start + rank * (rows / kPair);
#pragma unroll 1
      for (int k_tile = 0; k_tile < k_tiles; ++k_tile, state.advance()) {
        const uint32_t full = shared.pipeline.producer_acquire(state);
        if (rank == 0) ptx::mbarrier_arrive_expect_tx(full, pair_bytes);
        ptx::tma_load_2sm(shared.stages[state.stage].x.address(), maps.x, {k_tile * kTileK, first_row, 0, 0},
                          ptx::mapa(full, 0));
      }
    });
    producer_tail(shared.pipeline, state);
  }

  __device__ __forceinline__ void issue_mma(uint32_t tmem) const {
    PipelineState<kStages> state;
    PipelineState<kAccStages> acc_state;
    for_each_tile([&](const Tile&, int rows) {
      const ptx::InstrDescriptor shape{kPair * kTileN, rows, std::is_same_v<T, __nv_bfloat16>};
      const uint32_t acc = tmem + acc_state.stage * Tiles::kMaxTileM;
      const uint32_t acc_full = shared.acc_pipeline.producer_acquire(acc_state);
#pragma unroll 1
      for (int k_tile = 0; k_tile < k_tiles; ++k_tile, state.advance()) {
        const Stage& stage = shared.stages[state.stage];
        const auto weights = ptx::SmemDescriptor::at(stage.weights.address());
        const auto x = ptx::SmemDescriptor::at(stage.x.address());
        shared.pipeline.consumer_wait(state);
        ptx::tcgen05_fence_after_sync();
#pragma unroll
        for (int k = 0; k < kTileK / 16; ++k) {
          const int offset = stage.x.step_bytes(k);
          ptx::tcgen05_mma<kPair>(acc, weights + offset, x + offset, shape, k_tile > 0 || k > 0);
        }
        release_after_mma<kPair>(shared.pipeline, state);
      }
      ptx::tcgen05_commit<kPair>(acc_full);
      acc_state.advance();
    });
    producer_tail(shared.acc_pipeline, acc_state);
  }

  __device__ __forceinline__ void finish(EpilogueGroup own, uint32_t tmem) const {
    PipelineState<kAccStages> state;
    for_each_tile([&](const Tile& tile, int rows) {
      const typename EpilogueGroup::ColumnValues per_column = own.load_column_values(tile);
      shared.acc_pipeline.consumer_wait(state);
      ptx::tcgen05_fence_after_sync();
      own.finish(tmem + state.stage * Tiles::kMaxTileM, rows, per_column);
      ptx::tcgen05_fence_before_sync();
      __syncwarp();
      ptx::mbarrier_arrive_cluster(ptx::shared_address(&shared.acc_pipeline.empty[state.stage]), 0,
                                   threadIdx.x % kWarpSize == 0);
      state.advance();
    });
  }
};

template <class Block>
__global__ __launch_bounds__(Block::kThreads,
                             1) void tcgen05_linear(const __grid_constant__ Params p,
                                                    const __grid_constant__ TensorMaps maps,
                                                    const __grid_constant__ TileScheduler scheduler,
                                                    const int tile_m) {
  auto& shared = swizzled_shared<typename Block::Shared>();
  const Block block{p, maps, scheduler, tile_m, shared};
  // The shuffle tells the compiler that it is uniform.
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / kWarpSize, 0);

  if (threadIdx.x == 0) {
    for (const CUtensorMap* map : {&maps.x, maps.weights, maps.outputs}) ptx::prefetch_tensor_map(*map);
    block.init_barriers();
  }
  const uint32_t tmem = shared.tmem.allocate();
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  block.run_role(warp, tmem);
  shared.tmem.free();
}

template <class T>
Status launch_tcgen05(const Params& p, int tile_m, const DeviceFacts& device, Stream stream) {
  using Block = Tcgen05Linear<T>;
  constexpr int kPair = Block::kPair;
  TensorMaps maps;
  const Status status =
      make_maps(&maps, p, {tile_m / kPair, Block::kWeightRows, Block::EpilogueGroup::kSubtileM});
  if (!status.ok()) return status;

  const TileScheduler scheduler(p, tile_m, Tcgen05Tiles::kGroupTiles, kPair);
  const uint32_t pairs = std::min<uint32_t>(scheduler.units(), device.multiprocessors / kPair);
  const LaunchShape shape{dim3(pairs * kPair), dim3(Block::kThreads), Tcgen05Tiles::kSharedBytes, kPair};
  return launch<tcgen05_linear<Block>>(shape, stream, p, maps, scheduler, tile_m);
}

}  // namespace ltx::gemm
