// The product on sm_100: persistent, with the two blocks of a cluster working as one. Each loads its own tile
// of weights and half of x, and one thread of the first block issues the products of both. Tensor memory
// holds two tiles of sums, so each epilogue runs under the next main loop.
//
// Like Hopper's it computes W x^T. A product's width is a run-time operand here, so one kernel takes any
// multiple of 16 tokens, and the last tile is no wider than it has to be.
#pragma once

#include "device/swizzled_shared.cuh"
#include "gemm/tcgen05_epilogue.cuh"
#include "ptx/grid_dependency.cuh"
#include "ptx/remote.cuh"

namespace ltx::gemm {

template <class T>
struct Tcgen05Linear {
  using Tiles = Tcgen05Tiles;
  using Crew = Tcgen05Crew<T>;
  static constexpr int kPair = Tiles::kPair, kCrews = Tiles::kCrews, kStages = Tiles::kStages;
  static constexpr int kSumStages = ptx::kTensorColumns / Tiles::kMaxTokens;
  static constexpr int kWeightRows = 16;  // of a box; see load_weights()

  // The first warp of each role. The crews' warpgroups come before them.
  static constexpr int kFillers = 4 * kCrews, kDrainers = kFillers + kCrews;
  static constexpr int kWeightLoaders = kDrainers + kCrews, kTokenLoader = kWeightLoaders + 2;
  static constexpr int kIssuer = kTokenLoader + 1;
  static constexpr int kThreads = (kIssuer + 1) * kWarpSize;

  struct Stage {
    SwizzledTile<kTileFeatures, kTileDepth> weights;
    SwizzledTile<Tiles::kMaxTokens / kPair, kTileDepth> x;
  };

  // The issuer waits in the first block for what both have done, and its arrivals reach both.
  struct Shared {
    Stage stages[kStages];
    typename Crew::Slot slots[kCrews][Crew::kSlots];
    typename Crew::Barriers crews[kCrews];
    Pipeline<kStages> ring;
    Pipeline<kSumStages> sums;
    TensorMemory<kPair> memory;
  };
  static_assert(offsetof(Shared, memory) + sizeof(Shared::memory) <= Tiles::kSharedBytes);

  const Params& p;
  const TensorMaps& maps;
  const Scheduler& scheduler;
  const int tile_tokens;
  Shared& shared;
  const int rank = blockIdx.x % kPair;
  const int steps = ceil_div(p.depth, kTileDepth);

  __device__ __forceinline__ void init_barriers() const {
    for (auto& each : shared.crews) each.init();
    shared.ring.init(1, 1);
    shared.sums.init(1, kPair * 4 * kCrews);
    ptx::publish_barriers();
  }

  __device__ __forceinline__ void play(int warp, uint32_t memory) const {
    if (warp < kFillers) return finish(crew(warp / 4), memory);
    if (!ptx::elect_one()) return;
    if (warp < kWeightLoaders) {
      Crew own = crew(warp % kCrews);
      for_each_tile([&](const Tile& tile, int tokens) {
        warp < kDrainers ? own.fill(tile, tokens) : own.drain(tile, tokens);
      });
    } else if (warp < kTokenLoader) {
      load_weights(warp - kWeightLoaders);
    } else if (warp == kTokenLoader) {
      load_tokens();
    } else if (rank == 0) {
      issue(memory);
    }
  }

 private:
  __device__ __forceinline__ Crew crew(int number) const {
    return {p, maps, shared.slots[number], shared.crews[number], number};
  }

  // Calls body(tile, its width in tokens).
  template <class Body>
  __device__ __forceinline__ void for_each_tile(Body body) const {
#pragma unroll 1
    for (uint32_t unit = blockIdx.x / kPair; unit < scheduler.units(); unit += gridDim.x / kPair) {
      const Tile tile = scheduler.tile(p, unit, rank);
      body(tile, min(tile_tokens, round_up(p.tokens - tile.first_token, +Tiles::kStripTokens)));
    }
  }

  // A warp reads only its own 32 lanes of the sums, and a gated pair needs both halves in one thread. So the
  // halves are interleaved, 16 rows at a time, which also gives each warp the features that it has on Hopper.
  __device__ __forceinline__ void load_weights(int half) const {
    Cursor<kStages> at;
    for_each_tile([&](const Tile& tile, int) {
      const CUtensorMap& map = maps.weights[tile.projection_of(p, half)];
      const int first_row = tile.first_row_of(p, half);
#pragma unroll 1
      for (int step = 0; step < steps; ++step, at.advance()) {
        const uint32_t full = ptx::in_block(shared.ring.acquire(at), 0);
#pragma unroll
        for (int row = 0; row < kHalfFeatures; row += kWeightRows) {
          ptx::load_box_for_pair(shared.stages[at.stage].weights.address(2 * row + half * kWeightRows, 0),
                                 map, {step * kTileDepth, first_row + row, 0, 0}, full);
        }
      }
    });
  }

  __device__ __forceinline__ void load_tokens() const {
    const uint32_t pair_bytes = (kPair * kTileFeatures + tile_tokens) * ptx::kSwizzleBytes;
    Cursor<kStages> at;
    for_each_tile([&](const Tile& tile, int tokens) {
      const int first_row = tile.first_token + rank * (tokens / kPair);
#pragma unroll 1
      for (int step = 0; step < steps; ++step, at.advance()) {
        const uint32_t full = shared.ring.acquire(at);
        if (rank == 0) ptx::arrive_expecting(full, pair_bytes);
        ptx::load_box_for_pair(shared.stages[at.stage].x.address(), maps.x,
                               {step * kTileDepth, first_row, 0, 0}, ptx::in_block(full, 0));
      }
    });
    drain(shared.ring, at);
  }

  __device__ __forceinline__ void issue(uint32_t memory) const {
    Cursor<kStages> at;
    Cursor<kSumStages> sums_at;
    for_each_tile([&](const Tile&, int tokens) {
      const ptx::ProductShape shape{kPair * kTileFeatures, tokens, std::is_same_v<T, __nv_bfloat16>};
      const uint32_t sums = memory + sums_at.stage * Tiles::kMaxTokens;
      const uint32_t sums_full = shared.sums.acquire(sums_at);
#pragma unroll 1
      for (int step = 0; step < steps; ++step, at.advance()) {
        const Stage& stage = shared.stages[at.stage];
        const auto weights = ptx::SharedMatrix::at(stage.weights.address());
        const auto x = ptx::SharedMatrix::at(stage.x.address());
        shared.ring.wait_until_full(at);
        ptx::fence_after_sync();
#pragma unroll
        for (int k = 0; k < kTileDepth / 16; ++k) {
          const int offset = stage.x.step_bytes(k);
          ptx::multiply<kPair>(sums, weights + offset, x + offset, shape, step > 0 || k > 0);
        }
        release_after_products<kPair>(shared.ring, at);
      }
      ptx::arrive_after_products<kPair>(sums_full);
      sums_at.advance();
    });
    drain(shared.sums, sums_at);
  }

  __device__ __forceinline__ void finish(Crew own, uint32_t memory) const {
    Cursor<kSumStages> at;
    for_each_tile([&](const Tile& tile, int tokens) {
      const typename Crew::ByFeature by_feature = own.load_by_feature(tile);
      shared.sums.wait_until_full(at);
      ptx::fence_after_sync();
      own.finish(memory + at.stage * Tiles::kMaxTokens, tokens, by_feature);
      ptx::fence_before_sync();
      __syncwarp();
      ptx::arrive_in_block(ptx::shared_address(&shared.sums.empty[at.stage]), 0,
                           threadIdx.x % kWarpSize == 0);
      at.advance();
    });
  }
};

template <class Block>
__global__ __launch_bounds__(Block::kThreads,
                             1) void tcgen05_linear(const __grid_constant__ Params p,
                                                    const __grid_constant__ TensorMaps maps,
                                                    const __grid_constant__ Scheduler scheduler,
                                                    const int tile_tokens) {
  auto& shared = swizzled_shared<typename Block::Shared>();
  const Block block{p, maps, scheduler, tile_tokens, shared};
  // The shuffle tells the compiler that it is uniform.
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / kWarpSize, 0);

  if (threadIdx.x == 0) {
    for (const CUtensorMap* map : {&maps.x, maps.weights, maps.outputs}) ptx::prefetch_map(*map);
    block.init_barriers();
  }
  const uint32_t memory = shared.memory.allocate();
  ptx::release_next_grid();
  ptx::wait_for_prior_grid();
  block.play(warp, memory);
  shared.memory.free();
}

template <class T>
Status launch_tcgen05(const Params& p, int tile_tokens, const DeviceFacts& device, Stream stream) {
  using Block = Tcgen05Linear<T>;
  constexpr int kPair = Block::kPair;
  TensorMaps maps;
  const Status status = make_maps(&maps, p, {tile_tokens / kPair, Block::kWeightRows, Block::Crew::kStrip});
  if (!status.ok()) return status;

  const Scheduler scheduler(p, tile_tokens, Tcgen05Tiles::kGroupTiles, kPair);
  const uint32_t pairs = std::min<uint32_t>(scheduler.units(), device.multiprocessors / kPair);
  const LaunchShape shape{dim3(pairs * kPair), dim3(Block::kThreads), Tcgen05Tiles::kSharedBytes, kPair};
  return launch<tcgen05_linear<Block>>(shape, stream, p, maps, scheduler, tile_tokens);
}

}  // namespace ltx::gemm
