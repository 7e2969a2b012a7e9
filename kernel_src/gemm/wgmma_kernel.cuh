// The product on Hopper: persistent, with a TMA producer and two consumer warpgroups in ping-pong. Each
// has a whole tile, so one's epilogue runs under the other's main loop.
//
// It computes W x^T. The tokens then lie along wgmma's n, which takes any multiple of 8, and the plan can
// pick a tile that fills the last round for the number of tokens at hand.
#pragma once

#include "device/pipeline.cuh"
#include "device/reduce.cuh"
#include "device/swizzled_tile.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/fp8_scales.cuh"
#include "host/tensor_map.cuh"
#include "ptx/cluster.cuh"

namespace ltx::gemm {

struct TensorMaps {
  CUtensorMap x, weights[kMaxProjections];
};

// P is Params or Fp8Params.
template <class T, class Tiles, class P>
struct WgmmaLinear {
  using Params = P;
  static constexpr bool kFp8 = std::is_same_v<P, Fp8Params>;
  static constexpr int kSharedBytes = wgmma_shared_bytes<Tiles, kFp8>();
  static constexpr int kTokens = Tiles::kTokens;
  static constexpr int kStages = Tiles::kStages;
  static constexpr int kCluster = Tiles::kCluster;
  static constexpr int kThreads = 3 * ptx::kWarpgroupSize;
  // Named barriers, one of each kind for each consumer.
  static constexpr int kTensorCoresFree = 1, kStagingFree = 3, kTileStaged = 5;

  struct Stage {
    SwizzledTile<kHalfFeatures, kTileDepth> weights[2];
    SwizzledTile<kTokens, kTileDepth> x;
  };

  struct Shared {
    Stage stages[kStages];
    StagedTile<T, kTokens> staged;
    Pipeline<kStages> ring;
    TokenScales<kTokens> token_scales;  // only FP8 allocates it
  };
  static_assert(offsetof(Shared, token_scales) + kFp8 * sizeof(Shared::token_scales) <= kSharedBytes);

  using Scales = Fp8Scales<kTokens, ptx::kWarpgroupSize>;

  const Params& p;
  const Scheduler& scheduler;
  Shared& shared;
  const int rank = blockIdx.x % kCluster;
  const int steps = ceil_div(p.depth, kTileDepth);

  // This cluster's n-th unit of work.
  __device__ __forceinline__ static uint32_t unit(uint32_t n) {
    return blockIdx.x / kCluster + n * (gridDim.x / kCluster);
  }

  // One thread. The blocks of a cluster take turns to load x for all of them.
  __device__ __forceinline__ void produce(const TensorMaps& maps) const {
    Cursor<kStages> at;
    for (uint32_t n = 0; unit(n) < scheduler.units(); ++n) {
      const Tile tile = scheduler.tile(p, unit(n), rank);
#pragma unroll 1
      for (int step = 0; step < steps; ++step, at.advance()) {
        const Stage& stage = shared.stages[at.stage];
        const uint32_t full = shared.ring.acquire(at);
        ptx::arrive_expecting(full, sizeof(Stage));
        const int4 x_box{step * kTileDepth, tile.first_token, 0, 0};
        if constexpr (kCluster == 1) {
          ptx::load_box(stage.x.address(), maps.x, x_box, full);
        } else if (step % kCluster == rank) {
          ptx::load_box_for_cluster(stage.x.address(), maps.x, x_box, full, (1 << kCluster) - 1);
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          ptx::load_box(stage.weights[half].address(), maps.weights[tile.projection_of(p, half)],
                        {step * kTileDepth, tile.first_row_of(p, half), 0, 0}, full);
        }
      }
    }
  }

  // `warp` counts from the first consumer's first.
  __device__ __forceinline__ void consume(const Epilogue& epilogue, int warp) const {
    const int me = warp / 4, thread = threadIdx.x % ptx::kWarpgroupSize;
    Cursor<kStages> at;
    at.advance(me * steps);
    for (uint32_t n = me; unit(n) < scheduler.units(); n += 2, at.advance(steps)) {
      const auto wait_for_other = [&](int barrier) {
        if (n > 0) ptx::sync_named(barrier + me, 2 * ptx::kWarpgroupSize);
      };
      const auto hand_to_other = [&](int barrier) {
        if (unit(n + 1) < scheduler.units()) ptx::arrive_named(barrier + 1 - me, 2 * ptx::kWarpgroupSize);
      };
      const Tile tile = scheduler.tile(p, unit(n), rank);
      float bias[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        bias[i] = bias_of<T>(p, tile, i / 2, warp % 4 * 16 + i % 2 * 8 + thread % kWarpSize / 4);
      Scales scales;
      if constexpr (kFp8) scales.load(p, tile, warp % 4 * 16 + thread % kWarpSize / 4, thread);

      float sums[2][kTokens / 2] = {};
      ptx::pin(sums[0]);
      ptx::pin(sums[1]);
      wait_for_other(kTensorCoresFree);
      epilogue.prefetch<T, kTokens, ptx::kWarpgroupSize>(p, tile, thread);
      Cursor<kStages> previous;
#pragma unroll 1
      for (int step = 0; step < steps; ++step, previous = at, at.advance()) {
        shared.ring.wait_until_full(at);
        issue(sums, shared.stages[at.stage]);
        if (step == steps - 1) hand_to_other(kTensorCoresFree);
        ptx::wait_for_products<1>();
        if (step > 0) release(previous);
      }
      ptx::wait_for_products<0>();
      ptx::pin(sums[0]);
      ptx::pin(sums[1]);
      release(previous);

      wait_for_other(kStagingFree);
      if constexpr (kFp8) {
        scales.share(p, tile, shared.token_scales, thread);
        ptx::sync_named(kTileStaged + me, ptx::kWarpgroupSize);
      }
      stage_tile(sums, scales, bias, warp % 4);
      ptx::sync_named(kTileStaged + me, ptx::kWarpgroupSize);
      finish(epilogue, tile, thread);
      hand_to_other(kStagingFree);
    }
  }

  __device__ __forceinline__ static void issue(float (&sums)[2][kTokens / 2], const Stage& stage) {
    const auto weights = ptx::Descriptor::at(stage.weights[0].address());
    const auto x = ptx::Descriptor::at(stage.x.address());
    ptx::begin_products();
#pragma unroll
    for (int k = 0; k < kTileDepth / 16; ++k) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int offset = stage.x.step_bytes(k);
        const ptx::Descriptor own = weights + (half * sizeof(stage.weights[0]) + offset);
        if constexpr (kFp8) {
          ptx::wgmma_fp8(sums[half], own, x + offset, true);
        } else {
          ptx::wgmma<T>(sums[half], own, x + offset, true);
        }
      }
    }
    ptx::commit_products();
  }

  // Any block's producer may write this stage next, so all of them hear of it.
  __device__ __forceinline__ void release(Cursor<kStages> at) const {
    const uint32_t lane = threadIdx.x % kWarpSize;
    ptx::arrive_in_block(ptx::shared_address(&shared.ring.empty[at.stage]), lane % kCluster, lane < kCluster);
  }

  // Transposes eight tokens at a time: a thread's sums are four features of two tokens.
  __device__ __forceinline__ void stage_tile(const float (&sums)[2][kTokens / 2], const Scales& scales,
                                             const float (&bias)[4], int warp) const {
    const int lane = threadIdx.x % kWarpSize;
    const uint32_t own = ptx::shared_address(
        shared.staged.at(lane % 8, lane / 16 * kHalfFeatures + warp * 16 + lane / 8 % 2 * 8));
    const float2* token_scales = reinterpret_cast<const float2*>(shared.token_scales.in) + lane % 4;
    float2 next;  // read a step ahead: no load moves past the store below
    if constexpr (kFp8) next = token_scales[0];
#pragma unroll
    for (int eight = 0; eight < kTokens / 8; ++eight) {
      float2 tokens;
      if constexpr (kFp8) tokens = next, next = token_scales[4 * min(eight + 1, kTokens / 8 - 1)];
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair = &sums[i / 2][4 * eight + i % 2 * 2];
        if constexpr (kFp8) {
          words[i] = pack_pair<T>(fmaf(pair[0] * tokens.x, scales.features[i], bias[i]),
                                  fmaf(pair[1] * tokens.y, scales.features[i], bias[i]));
        } else {
          words[i] = pack_pair<T>(pair[0] + bias[i], pair[1] + bias[i]);
        }
      }
      ptx::store_matrices_transposed(own + 8 * eight * sizeof(shared.staged.chunks[0]), words);
    }
  }

  __device__ __forceinline__ void finish(const Epilogue& epilogue, const Tile& tile, int thread) const {
    if constexpr (kFp8) {
      if (p.out_scales)
        return finish_quantized<ptx::kWarpgroupSize>(p, tile, shared.staged, shared.token_scales, thread);
    }
    epilogue.finish<ptx::kWarpgroupSize, Tiles::kEpilogueRows>(p, tile, shared.staged, thread);
  }
};

template <class Block>
__global__ __cluster_dims__(Block::kCluster, 1, 1)
    __launch_bounds__(Block::kThreads, 1) void wgmma_linear(const __grid_constant__ typename Block::Params p,
                                                            const __grid_constant__ TensorMaps maps,
                                                            const __grid_constant__ Scheduler scheduler,
                                                            const __grid_constant__ Epilogue epilogue) {
  extern __shared__ __align__(1024) char wgmma_memory[];
  const Block block{p, scheduler, *reinterpret_cast<typename Block::Shared*>(wgmma_memory)};
  const int warp =
      __shfl_sync(kFullWarp, threadIdx.x / kWarpSize, 0);  // tells the compiler that it is uniform

  if (threadIdx.x == 0) {
    ptx::prefetch_map(maps.x);
    ptx::prefetch_map(maps.weights[0]);
    block.shared.ring.init(1, 4 * Block::kCluster);
    ptx::publish_barriers();
  }
  __syncthreads();
  ptx::sync_cluster();
  ptx::release_next_grid();
  ptx::wait_for_prior_grid();

  // No block may leave while another can still write to it.
  if (warp < 4) {
    ptx::shrink_registers<24>();
    if (threadIdx.x == 0) block.produce(maps);
    ptx::sync_cluster();
  } else {
    ptx::grow_registers<240>();
    block.consume(epilogue, warp - 4);
    ptx::sync_cluster();
  }
}

template <class T, class Tiles, class P>
Status launch_wgmma(const P& p, const DeviceFacts& device, Stream stream) {
  using Block = WgmmaLinear<T, Tiles, P>;
  const auto map = [&](CUtensorMap* to, const Matrix& from, int rows, int box_rows) {
    return make_tensor_map(to, {from.data, {p.depth, rows, 1, 1}, {from.stride, 0, 0}}, box_rows);
  };
  TensorMaps maps;
  Status status = map(&maps.x, p.x, p.tokens, Tiles::kTokens);
  for (int i = 0; i < p.count && status.ok(); ++i) {
    status = map(&maps.weights[i], p.projections[i].weight, p.projections[i].features, kHalfFeatures);
  }
  if (!status.ok()) return status;

  const Scheduler scheduler(p, Tiles::kTokens, Tiles::kGroupTiles, Tiles::kCluster);
  const uint32_t clusters = std::min<uint32_t>(scheduler.units(), device.multiprocessors / Tiles::kCluster);
  const LaunchShape shape{dim3(clusters * Tiles::kCluster), dim3(Block::kThreads), Block::kSharedBytes};
  return launch<wgmma_linear<Block>>(shape, stream, p, maps, scheduler, Epilogue(p));
}

template <class P>
Status launch_planned_wgmma(const P& p, const Plan& plan, const DeviceFacts& device, Stream stream) {
  return dispatch_half_dtype(p.dtype, [&](auto element) {
    using T = decltype(element);
    Status status{"the plan's tile is not compiled"};
    for_each_wgmma_tiles([&](auto tiles) {
      if (tiles.kTokens == plan.tile_tokens) status = launch_wgmma<T, decltype(tiles)>(p, device, stream);
    });
    return status;
  });
}

}  // namespace ltx::gemm
