// The product on Hopper: persistent, with a TMA producer and two consumer warpgroups, each on a tile of its
// own (tiles.h has their two ways of working). A fourth role, the mover, owns the staging tile: through it
// TMA brings the residual, and takes the result away.
//
// It computes W x^T. The tokens then lie along wgmma's n, which takes any multiple of 8, and the plan can
// pick a tile that fills the last round for the number of tokens at hand.
#pragma once

#include "device/pipeline.cuh"
#include "device/swizzled_shared.cuh"
#include "gemm/fp8_scales.cuh"
#include "gemm/tensor_maps.cuh"
#include "gemm/wgmma_sums.cuh"
#include "ptx/cluster.cuh"
#include "ptx/grid_dependency.cuh"

namespace ltx::gemm {

// P is Params or Fp8Params.
template <class T, class Tiles, class P>
struct WgmmaLinear {
  using Params = P;
  static constexpr bool kFp8 = std::is_same_v<P, Fp8Params>;
  static constexpr int kSharedBytes = wgmma_shared_bytes<Tiles, kFp8>();
  static constexpr int kTokens = Tiles::kTokens;
  static constexpr int kStages = Tiles::kStages;
  static constexpr int kAbreast = Tiles::kAbreast;
  static constexpr int kConsumerRegisters = kTokens <= 192 ? 232 : 240;
  static constexpr int kProducerRegisters = 504 - 2 * kConsumerRegisters;
  static constexpr int kThreads = 3 * ptx::kWarpgroupSize;
  static constexpr int kTensorCoresFree = 1;  // a named barrier for each consumer
  static_assert(kTokens <= kMinTokensPerGate);

  using Sums = WgmmaSums<T, kTokens>;

  struct Stage {
    SwizzledTile<kHalfFeatures, kTileDepth> weights[kAbreast][2];
    SwizzledTile<kTokens, kTileDepth> x;
  };

  struct Shared {
    Stage stages[kStages];
    typename Sums::Staged staged;
    Pipeline<kStages> ring;
    uint64_t lent[2], returned;         // the staging tile: to each consumer, and to the mover
    TokenScales<kTokens> token_scales;  // lent with it; only FP8 allocates them
  };
  static_assert(offsetof(Shared, token_scales) + kFp8 * sizeof(Shared::token_scales) <= kSharedBytes);

  const Params& p;
  const TensorMaps& maps;
  const Scheduler& scheduler;
  Shared& shared;
  const int rank = blockIdx.x % kCluster;
  const int steps = ceil_div(p.depth, kTileDepth);

  // The block's n-th tile goes to consumer n % 2.
  __device__ __forceinline__ static uint32_t unit_of(uint32_t n) {
    return blockIdx.x / kCluster + n / kAbreast * (gridDim.x / kCluster);
  }
  __device__ __forceinline__ bool has_tile(uint32_t n) const { return unit_of(n) < scheduler.units(); }
  __device__ __forceinline__ Tile tile_at(uint32_t n) const {
    if constexpr (kAbreast == 1) return scheduler.tile(p, unit_of(n), rank);
    Tile tile = scheduler.tile(p, unit_of(n), n % 2);
    tile.first_token += rank * kTokens;
    return tile;
  }

  __device__ __forceinline__ uint32_t lent(int consumer) const {
    return ptx::shared_address(&shared.lent[consumer]);
  }
  __device__ __forceinline__ uint32_t returned() const { return ptx::shared_address(&shared.returned); }

  __device__ __forceinline__ void init_barriers() const {
    shared.ring.init(1, 4 * kAbreast * kCluster);
    for (int consumer = 0; consumer < 2; ++consumer) ptx::init_barrier(lent(consumer), 1 + kWarpSize);
    ptx::init_barrier(returned(), ptx::kWarpgroupSize);
    ptx::publish_barriers();
  }

  // One thread. The blocks of a cluster take turns to load what they share.
  __device__ __forceinline__ void produce() const {
    Cursor<kStages> at;
    for (uint32_t n = 0; has_tile(n); n += kAbreast) {
      Tile tiles[kAbreast];
#pragma unroll
      for (int i = 0; i < kAbreast; ++i) tiles[i] = tile_at(n + i);
#pragma unroll 1
      for (int step = 0; step < steps; ++step, at.advance()) {
        const Stage& stage = shared.stages[at.stage];
        const uint32_t full = shared.ring.acquire(at);
        const auto load = [&](const auto& to, const CUtensorMap& map, int row, bool is_shared, int turn) {
          const int4 box{step * kTileDepth, row, 0, 0};
          if (!is_shared) return ptx::load_box(to.address(), map, box, full);
          if (turn == rank) ptx::load_box_for_cluster(to.address(), map, box, full, (1 << kCluster) - 1);
        };
        ptx::arrive_expecting(full, sizeof(Stage));
        load(stage.x, maps.x, tiles[0].first_token, kAbreast == 1, step % 2);
#pragma unroll
        for (int i = 0; i < 2 * kAbreast; ++i) {
          const Tile& tile = tiles[i / 2];
          load(stage.weights[i / 2][i % 2], maps.weights[tile.projection_of(p, i % 2)],
               tile.first_row_of(p, i % 2), kAbreast == 2, i % 2);
        }
      }
    }
  }

  class Mover;
  class Consumer;
};

// One warp.
template <class T, class Tiles, class P>
class WgmmaLinear<T, Tiles, P>::Mover : WgmmaLinear {
 public:
  __device__ __forceinline__ explicit Mover(const WgmmaLinear& block) : WgmmaLinear(block) {}

  __device__ __forceinline__ void run() {
    wait_for_return();  // the first residual must not hold up the first products
    for (uint32_t n = 0; has_tile(n); ++n) {
      const Tile tile = tile_at(n);
      if constexpr (kFp8) shared.token_scales.load(p, tile);
      if (leads) ptx::wait_for_store_sources();
      if (leads && p.residual) {  // for a consumer that will be waiting by the time that it is loaded
        if (has_token_gate(p)) prefetch_residual(tile);
        if (kAbreast == 2 && n % 2 == 0) prefetch_residual(tile_at(n + 1));
      }
      if (has_token_gate(p)) lend(n, tile, &maps.gate);
      lend(n, tile, p.residual ? &maps.residual : nullptr);
      if (leads) store(tile);
      __syncwarp();
    }
    if (leads) ptx::wait_for_store_sources();
  }

 private:
  const bool leads = threadIdx.x % kWarpSize == 0;
  uint32_t returned_parity = 0;

  __device__ __forceinline__ void wait_for_return() {
    ptx::wait(returned(), returned_parity);
    returned_parity ^= 1;
  }

  __device__ __forceinline__ static int4 box(const Tile& tile, int half) {
    return {tile.first_feature + half * kHalfFeatures, tile.first_token, 0, 0};
  }

  __device__ __forceinline__ uint32_t slab(int half) const {
    return shared.staged.address() + half * shared.staged.kSlabBytes;
  }

  __device__ __forceinline__ void prefetch_residual(const Tile& tile) const {
    for (int half = 0; half < 2; ++half) ptx::prefetch_box_to_l2(maps.residual, box(tile, half));
  }

  // To the consumer of tile n, with that tile of `contents` in it if there are any.
  __device__ __forceinline__ void lend(uint32_t n, const Tile& tile, const CUtensorMap* contents) {
    if (leads) ptx::arrive_expecting(lent(n % 2), contents ? sizeof(shared.staged) : 0);
    if (leads && contents) {
      for (int half = 0; half < 2; ++half) ptx::load_box(slab(half), *contents, box(tile, half), lent(n % 2));
    }
    ptx::arrive(lent(n % 2));
    wait_for_return();
  }

  __device__ __forceinline__ void store(const Tile& tile) const {
    const CUtensorMap& output = maps.outputs[tile.output];
    const bool narrow = has_fp8_output(p);  // its map counts pairs
    ptx::store_box(output, {tile.first_feature >> narrow, tile.first_token, 0, 0}, slab(0));
    if (!narrow && !p.paired) ptx::store_box(output, box(tile, 1), slab(1));
    ptx::commit_stores();
  }
};

template <class T, class Tiles, class P>
class WgmmaLinear<T, Tiles, P>::Consumer : WgmmaLinear {
 public:
  __device__ __forceinline__ Consumer(const WgmmaLinear& block, int me) : WgmmaLinear(block), me(me) {}

  __device__ __forceinline__ void run() {
    const int others_steps = kAbreast == 1 ? steps : 0;
    at.advance(me * others_steps);
    for (uint32_t n = me; has_tile(n); n += 2, at.advance(others_steps)) {
      const ByFeature own = load_by_feature(tile_at(n));
      sums.fill(kFp8 ? Floats<4>{} : own.bias);
      sums.pin();
      if (n == 0) {
        shared.ring.wait_until_full(at);
        ptx::arrive(returned());
      } else if (kAbreast == 1) {
        ptx::sync_named(kTensorCoresFree + me, 2 * ptx::kWarpgroupSize);
      }
      multiply(kAbreast == 1 && has_tile(n + 1));
      finish(own);
    }
  }

 private:
  // What the epilogue needs of a thread's four features. The wait for the tensor cores hides its loads.
  struct ByFeature {
    Floats<4> bias, scales;
    Floats<4> gates[2];  // with the table; the table alone for a gate that differs by token
    int gate_boundary;
  };

  const int me;
  Cursor<kStages> at;
  uint32_t lent_parity = 0;
  Sums sums;

  __device__ __forceinline__ ByFeature load_by_feature(const Tile& tile) const {
    ByFeature own{};
    int features[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int projection = tile.projection_of(p, i / 2);
      features[i] =
          min(tile.first_row_of(p, i / 2) + Sums::row_in_half(i), p.projections[projection].features - 1);
      own.bias[i] = bias_of<T>(p.projections[projection], features[i]);
      if constexpr (kFp8) own.scales[i] = p.weight_scales[projection][features[i]];
    }
    if (!p.gate) return own;

    const auto values = [&](const Matrix& matrix, int row) {
      const T* from = row_of<T>(matrix, row);
      return Floats<4>{from[features[0]], from[features[1]], from[features[2]], from[features[3]]};
    };
    if (p.gate_table) own.gates[0] = values(p.gate_table, 0);
    if (has_token_gate(p)) return own;
    const int row = min(tile.first_token, p.tokens - 1) / p.tokens_per_gate,
              boundary = (row + 1) * p.tokens_per_gate;
    own.gates[1] = own.gates[0] + values(p.gate, row + (boundary < p.tokens));
    own.gates[0] = own.gates[0] + values(p.gate, row);
    own.gate_boundary = boundary - tile.first_token;
    return own;
  }

  __device__ __forceinline__ void multiply(bool other_has_work) {
    Cursor<kStages> previous;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, previous = at, at.advance()) {
      shared.ring.wait_until_full(at);
      issue(shared.stages[at.stage]);
      if (step == steps - 1 && other_has_work) {
        ptx::arrive_named(kTensorCoresFree + 1 - me, 2 * ptx::kWarpgroupSize);
      }
      ptx::wait_for_products<1>();
      if (step > 0) release(previous);
    }
    ptx::wait_for_products<0>();
    sums.pin();
    release(previous);
  }

  __device__ __forceinline__ void issue(const Stage& stage) {
    const auto weights = ptx::Descriptor::at(stage.weights[me % kAbreast][0].address());
    const auto x = ptx::Descriptor::at(stage.x.address());
    ptx::begin_products();
#pragma unroll
    for (int k = 0; k < kTileDepth / 16; ++k) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int offset = stage.x.step_bytes(k);
        const ptx::Descriptor own = weights + (half * sizeof(stage.weights[0][0]) + offset);
        if constexpr (kFp8) {
          ptx::wgmma_fp8(sums.halves[half], own, x + offset, true);
        } else {
          ptx::wgmma<T>(sums.halves[half], own, x + offset, true);
        }
      }
    }
    ptx::commit_products();
  }

  // Any block's producer may write this stage next, so all of them hear of it.
  __device__ __forceinline__ void release(Cursor<kStages> used) const {
    const uint32_t lane = threadIdx.x % kWarpSize;
    ptx::arrive_in_block(ptx::shared_address(&shared.ring.empty[used.stage]), lane % kCluster,
                         lane < kCluster);
  }

  __device__ __forceinline__ void finish(const ByFeature& own) {
    if constexpr (kFp8) {
      borrow_staging();
      // Always true. Only a pass that may be skipped does ptxas keep in place; otherwise it spills.
      if (p.x_scales) sums.scale(shared.token_scales.in, own.scales, own.bias);
    }
    sums.activate(p.activation, p.paired);
    if constexpr (!kFp8) borrow_staging();
    if (has_token_gate(p)) {
      sums.join_staged(shared.staged, [&](float sum, float gate, int feature) {
        return sum * (gate + own.gates[0][feature]);
      });
      return_staging();
      borrow_staging();
    } else if (p.gate) {
      sums.gate(own.gates, own.gate_boundary);
    }
    if (p.residual)
      sums.join_staged(shared.staged, [](float sum, float residual, int) { return sum + residual; });
    if (has_fp8_output(p)) {
      sums.stage_quantized(shared.staged, shared.token_scales.inverse_out);
    } else {
      sums.stage(shared.staged);
    }
    return_staging();
  }

  __device__ __forceinline__ void borrow_staging() {
    ptx::wait(lent(me), lent_parity);
    lent_parity ^= 1;
  }

  __device__ __forceinline__ void return_staging() const {
    ptx::fence_for_async_readers();
    ptx::arrive(returned());
  }
};

template <class Block>
__global__ __cluster_dims__(kCluster, 1, 1)
    __launch_bounds__(Block::kThreads, 1) void wgmma_linear(const __grid_constant__ typename Block::Params p,
                                                            const __grid_constant__ TensorMaps maps,
                                                            const __grid_constant__ Scheduler scheduler) {
  const Block block{p, maps, scheduler, swizzled_shared<typename Block::Shared>()};
  const int warp =
      __shfl_sync(kFullWarp, threadIdx.x / kWarpSize, 0);  // tells the compiler that it is uniform

  if (threadIdx.x == 0) {
    for (const CUtensorMap* map : {&maps.x, maps.weights, maps.outputs}) ptx::prefetch_map(*map);
    block.init_barriers();
  }
  __syncthreads();
  ptx::sync_cluster();
  ptx::release_next_grid();
  ptx::wait_for_prior_grid();

  // No block may leave while another can still write to it.
  if (warp < 4) {
    ptx::shrink_registers<Block::kProducerRegisters>();
    if (threadIdx.x == 0) block.produce();
    if (warp == 1) typename Block::Mover(block).run();
    ptx::sync_cluster();
  } else {
    ptx::grow_registers<Block::kConsumerRegisters>();
    typename Block::Consumer(block, warp / 4 - 1).run();
    ptx::sync_cluster();
  }
}

template <class T, class Tiles, class P>
Status launch_wgmma(const P& p, const DeviceFacts& device, Stream stream) {
  using Block = WgmmaLinear<T, Tiles, P>;
  TensorMaps maps;
  const Status status = make_maps(&maps, p, {Tiles::kTokens, kHalfFeatures, Tiles::kTokens});
  if (!status.ok()) return status;

  constexpr int kUnitTokens = Tiles::kAbreast * Tiles::kTokens;
  const int group_tiles =
      std::clamp<int64_t>(Tiles::kGroupBytes / (int64_t{2} * kUnitTokens * p.depth), Tiles::kGroupTiles, 64);
  const Scheduler scheduler(p, kUnitTokens, group_tiles, kUnitTiles);
  const uint32_t clusters = std::min<uint32_t>(scheduler.units(), device.multiprocessors / kCluster);
  const LaunchShape shape{dim3(clusters * kCluster), dim3(Block::kThreads), Block::kSharedBytes};
  return launch<wgmma_linear<Block>>(shape, stream, p, maps, scheduler);
}

template <class P>
Status launch_planned_wgmma(const P& p, const Plan& plan, const DeviceFacts& device, Stream stream) {
  return dispatch_half_dtype(p.dtype, [&](auto element) {
    using T = decltype(element);
    Status status{"the plan's tile is not compiled"};
    for_each_wgmma_tiles<std::is_same_v<P, Fp8Params>>([&](auto tiles) {
      if (tiles.kTokens == plan.tile_tokens && tiles.kAbreast == plan.abreast)
        status = launch_wgmma<T, decltype(tiles)>(p, device, stream);
    });
    return status;
  });
}

}  // namespace ltx::gemm
