// GEMM on Hopper: persistent, with a TMA producer and two consumer warpgroups, each on a tile of its own,
// ping-pong or cooperative (see tiles.h). An epilogue warp owns the staging tile: through it TMA brings the
// residual, and takes the result away.
//
// It swaps A and B, and computes W x^T. M then lies along wgmma's n, which takes any multiple of 8, and the
// plan can pick a tile that fills the last wave for the M at hand.
//
// Adapters are further K tiles in the same pipeline. They are 16-bit ones in an 8-bit GEMM too, whose
// accumulators are therefore scaled in between. In training they are rounded there.
//
// For an input's gradient, K runs down the weights' rows, through one layer after another.
#pragma once

#include "device/pipeline.cuh"
#include "device/swizzled_shared.cuh"
#include "gemm/lora.cuh"
#include "gemm/row_scales.cuh"
#include "gemm/tensor_maps.cuh"
#include "gemm/wgmma_accumulator.cuh"
#include "ptx/cluster.cuh"
#include "ptx/pdl.cuh"

namespace ltx::gemm {

// P is Params, Fp8Params, Int8Params or DgradParams.
template <class T, class Tiles, class P>
struct WgmmaLinear {
  using Params = P;
  using Maps = MapsFor<P>;
  static constexpr bool kScaled = kIsScaled<P>, kFp8 = kScaled && !kIsInt8<P>, kDgrad = kIsDgrad<P>;
  using Operand = std::conditional_t<kFp8, E4M3, std::conditional_t<kScaled, int8_t, T>>;
  static constexpr int kSharedBytes = wgmma_shared_bytes<Tiles, kScaled>();
  static constexpr int kTileM = Tiles::kTileM;
  static constexpr int kStages = Tiles::kStages;
  static constexpr bool kCooperative = Tiles::kCooperative, kPingPong = !kCooperative;
  static constexpr int kStageTiles = kConsumersPerStage<Tiles>;
  static constexpr int kConsumerRegisters = kTileM <= 192 ? 232 : 240;
  static constexpr int kProducerRegisters = 504 - 2 * kConsumerRegisters;
  static constexpr int kThreads = 3 * ptx::kWarpgroupSize;
  static constexpr int kTensorCoresFree = 1;  // a named barrier for each consumer
  static_assert(kTileM <= kMinRowsPerGate);

  using Accumulator = WgmmaAccumulator<T, kTileM>;

  struct Stage {
    SwizzledTile<kHalfN, kTileK> weights[kStageTiles][2];
    SwizzledTile<kTileM, kTileK> x;
  };

  struct Shared {
    Stage stages[kStages];
    typename Accumulator::Staged staged;
    Pipeline<kStages> pipeline;
    uint64_t staging_full[2], staging_done;  // the staging tile: to each consumer, and back
    OutputScales<kTileM> output_scales;      // from here on, only 8 bits allocate it
    InputScales<kTileM> input_scales[kConsumerWarps];
  };
  static_assert(offsetof(Shared, output_scales) +
                    kScaled * (sizeof(Shared::output_scales) + sizeof(Shared::input_scales)) <=
                kSharedBytes);

  const Params& p;
  const Maps& maps;
  const LoraTiles& lora;
  const TileScheduler& scheduler;
  Shared& shared;
  const int rank = blockIdx.x % kCluster;
  const int k_tiles = ceil_div(p.k, kTileK);

  // The block's nth tile goes to consumer nth % 2.
  __device__ __forceinline__ static uint32_t unit_of(uint32_t nth) {
    return blockIdx.x / kCluster + nth / kStageTiles * (gridDim.x / kCluster);
  }
  __device__ __forceinline__ bool has_tile(uint32_t nth) const { return unit_of(nth) < scheduler.units(); }
  __device__ __forceinline__ Tile tile_at(uint32_t nth) const {
    if constexpr (kPingPong) return scheduler.tile(p, unit_of(nth), rank);
    Tile tile = scheduler.tile(p, unit_of(nth), nth % 2);
    tile.m_start += rank * kTileM;
    return tile;
  }

  __device__ __forceinline__ uint32_t staging_full(int consumer) const {
    return ptx::shared_address(&shared.staging_full[consumer]);
  }
  __device__ __forceinline__ uint32_t staging_done() const {
    return ptx::shared_address(&shared.staging_done);
  }

  __device__ __forceinline__ void init_barriers() const {
    shared.pipeline.init(1, 4 * kStageTiles * kCluster);
    for (int consumer = 0; consumer < 2; ++consumer)
      ptx::mbarrier_init(staging_full(consumer), 1 + kWarpSize);
    ptx::mbarrier_init(staging_done(), ptx::kWarpgroupSize);
    ptx::fence_barrier_init();
  }

  // Where the first K tile of an operand lies.
  struct Source {
    const CUtensorMap& map;
    int column, row;
    bool is_transposed = false;  // in memory

    __device__ __forceinline__ int4 box(int k_tile) const {
      const int k = column + k_tile * kTileK;
      return is_transposed ? int4{row, k, 0, 0} : int4{k, row, 0, 0};
    }
  };

  __device__ __forceinline__ const CUtensorMap& first_x() const {
    if constexpr (kDgrad) {
      return maps.grads[0];
    } else {
      return maps.x;
    }
  }

  // One thread.
  __device__ __forceinline__ void produce() const {
    PipelineState<kStages> state;
    for (uint32_t nth = 0; has_tile(nth); nth += kStageTiles) {
      Tile tiles[kStageTiles];
#pragma unroll
      for (int i = 0; i < kStageTiles; ++i) tiles[i] = tile_at(nth + i);
      const int m_start = tiles[0].m_start;
      if constexpr (kDgrad) {
#pragma unroll  // a counter would spill from the producer's few registers
        for (int i = 0; i < kMaxProjections; ++i) {
          if (i == p.layer_count) break;
          load_k_tiles(state, tiles, ceil_div(p.layers[i].n, kTileK), {maps.grads[i], 0, m_start},
                       [&](int, int row) { return Source{maps.weights[i], 0, row, true}; });
        }
      } else {
        load_k_tiles(state, tiles, k_tiles, {maps.x, 0, m_start},
                     [&](int projection, int row) { return Source{maps.weights[projection], 0, row}; });
      }
      load_k_tiles(state, tiles, lora.k_tiles, {lora.x, lora.x_columns[tiles[0].output], m_start},
                   [&](int projection, int row) {
                     return Source{lora.weight, lora.weight_columns[projection],
                                   lora.weight_rows[projection] + row, kDgrad};
                   });
    }
  }

  // The blocks of a cluster take turns to load what they share.
  template <class Weights>
  __device__ __forceinline__ void load_k_tiles(PipelineState<kStages>& state,
                                               const Tile (&tiles)[kStageTiles], int count, Source x,
                                               Weights weights) const {
    // A half past the end of N is left as it is: TMA takes longer to fill in zeros than to load.
    bool is_needed[2 * kStageTiles];
    uint32_t bytes = sizeof(Stage::x);
#pragma unroll
    for (int i = 0; i < 2 * kStageTiles; ++i) {
      is_needed[i] = kCooperative || tiles[i / 2].has_rows(p, i % 2);
      bytes += is_needed[i] * sizeof(Stage::weights[0][0]);
    }
#pragma unroll 1
    for (int k_tile = 0; k_tile < count; ++k_tile, state.advance()) {
      const Stage& stage = shared.stages[state.stage];
      const uint32_t full = shared.pipeline.producer_acquire(state);
      const auto load = [&](const auto& to, Source from, bool is_shared, int turn) {
        const int4 box = from.box(k_tile);
        if (!is_shared) return ptx::tma_load(to.address(), from.map, box, full);
        if (turn == rank) ptx::tma_load_multicast(to.address(), from.map, box, full, (1 << kCluster) - 1);
      };
      ptx::mbarrier_arrive_expect_tx(full, bytes);
      load(stage.x, x, kPingPong, k_tile % 2);
#pragma unroll
      for (int i = 0; i < 2 * kStageTiles; ++i) {
        const Tile& tile = tiles[i / 2];
        if (!is_needed[i]) continue;
        load(stage.weights[i / 2][i % 2], weights(tile.projection_of(p, i % 2), tile.first_row_of(p, i % 2)),
             kCooperative, i % 2);
      }
    }
  }

  class EpilogueWarp;
  class Consumer;
};

// One warp.
template <class T, class Tiles, class P>
class WgmmaLinear<T, Tiles, P>::EpilogueWarp : WgmmaLinear {
 public:
  __device__ __forceinline__ explicit EpilogueWarp(const WgmmaLinear& block) : WgmmaLinear(block) {}

  __device__ __forceinline__ void run() {
    wait_for_consumer();  // the first residual must not hold up the first MMAs
    for (uint32_t nth = 0; has_tile(nth); ++nth) {
      const Tile tile = tile_at(nth);
      if constexpr (kFp8) {
        if (has_fp8_output(p)) shared.output_scales.load(p, tile);
      }
      if (leads) ptx::tma_store_wait();
      if (leads && p.residual) {  // for a consumer that will be waiting by the time that it is loaded
        if (has_per_row_gate(p)) prefetch_residual(tile);
        if (kCooperative && nth % 2 == 0) prefetch_residual(tile_at(nth + 1));
      }
      if (has_per_row_gate(p)) fill_staging(nth, tile, &maps.gate);
      fill_staging(nth, tile, p.residual ? &maps.residual : nullptr);
      if (leads) store(tile);
      __syncwarp();
    }
    if (leads) ptx::tma_store_wait();
  }

 private:
  const bool leads = threadIdx.x % kWarpSize == 0;
  uint32_t done_phase = 0;

  __device__ __forceinline__ void wait_for_consumer() {
    ptx::mbarrier_wait(staging_done(), done_phase);
    done_phase ^= 1;
  }

  __device__ __forceinline__ static int4 box(const Tile& tile, int half) {
    return {tile.n_start + half * kHalfN, tile.m_start, 0, 0};
  }

  __device__ __forceinline__ uint32_t slab(int half) const {
    return shared.staged.address() + half * shared.staged.kSlabBytes;
  }

  __device__ __forceinline__ void prefetch_residual(const Tile& tile) const {
    for (int half = 0; half < 2; ++half) ptx::tma_prefetch(maps.residual, box(tile, half));
  }

  // To the consumer of the nth tile, with that tile of `contents` in it if there are any.
  __device__ __forceinline__ void fill_staging(uint32_t nth, const Tile& tile, const CUtensorMap* contents) {
    if (leads) ptx::mbarrier_arrive_expect_tx(staging_full(nth % 2), contents ? sizeof(shared.staged) : 0);
    if (leads && contents) {
      for (int half = 0; half < 2; ++half)
        ptx::tma_load(slab(half), *contents, box(tile, half), staging_full(nth % 2));
    }
    ptx::mbarrier_arrive(staging_full(nth % 2));
    wait_for_consumer();
  }

  __device__ __forceinline__ void store(const Tile& tile) const {
    const CUtensorMap& output = maps.outputs[tile.output];
    const bool narrow = has_fp8_output(p);  // its map counts pairs
    ptx::tma_store(output, {tile.n_start >> narrow, tile.m_start, 0, 0}, slab(0));
    if (!narrow && !p.glu) ptx::tma_store(output, box(tile, 1), slab(1));
    ptx::tma_store_commit();
  }
};

template <class T, class Tiles, class P>
class WgmmaLinear<T, Tiles, P>::Consumer : WgmmaLinear {
 public:
  __device__ __forceinline__ Consumer(const WgmmaLinear& block, int me) : WgmmaLinear(block), me(me) {}

  __device__ __forceinline__ void run() {
    const int others_k_tiles = kPingPong ? k_tiles + lora.k_tiles : 0;
    state.advance(me * others_k_tiles);
    for (uint32_t nth = me; has_tile(nth); nth += 2, state.advance(others_k_tiles)) {
      const ColumnValues own = kDgrad ? ColumnValues{} : load_column_values(tile_at(nth));
      if constexpr (kScaled) input_scales().start_loading(p, tile_at(nth));
      auto&& sums = acc.template start<Operand>(kScaled ? Floats<4>{} : own.bias);
      sums.fence_operand();
      if (nth == 0) {
        shared.pipeline.consumer_wait(state);
        ptx::mbarrier_arrive(staging_done());
      } else if (kPingPong) {
        ptx::named_barrier_sync(kTensorCoresFree + me, 2 * ptx::kWarpgroupSize);
      }
      const bool other_has_work = kPingPong && has_tile(nth + 1);
      // An adapter's down-projection often has no more outputs than one half, and would wait for the other's
      // MMAs.
      const bool is_thin = kTileM == kSingleWaveTileM && !tile_at(nth).has_rows(p, 1);
      const int last_k_tiles = kScaled || p.lora.rounds_first ? lora.k_tiles : 0;
      const int first_k_tiles = k_tiles + lora.k_tiles - last_k_tiles;
      const bool hands_over = other_has_work && last_k_tiles == 0;
      is_thin ? mainloop<Operand, 1>(sums, first_k_tiles, hands_over)
              : mainloop<Operand, 2>(sums, first_k_tiles, hands_over);
      if constexpr (kScaled) {
        if constexpr (kIsInt8<P>) acc.convert(sums);
        // Always true. Only a pass that may be skipped does ptxas keep in place; otherwise it spills.
        if (p.x_scales) acc.scale(input_scales().wait(), own.scales, own.bias);
        acc.fence_operand();
      }
      if (last_k_tiles > 0) {
        if constexpr (!kScaled) acc.round(), acc.fence_operand();
        mainloop<T, 2>(acc, last_k_tiles, other_has_work);
      }
      epilogue(own);
    }
  }

 private:
  // What the epilogue needs of a thread's four columns. The wait for the tensor cores hides its loads.
  struct ColumnValues {
    Floats<4> bias, scales;
    Floats<4> gates[2];  // with the table; the table alone for a gate that differs by row
    int gate_boundary;
  };

  const int me;
  PipelineState<kStages> state;
  uint32_t staging_phase = 0;
  Accumulator acc;

  __device__ __forceinline__ ColumnValues load_column_values(const Tile& tile) const {
    ColumnValues own{};
    int n_idx[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int projection = tile.projection_of(p, i / 2);
      n_idx[i] =
          min(tile.first_row_of(p, i / 2) + Accumulator::row_in_half(i), p.projections[projection].n - 1);
      own.bias[i] = bias_of<T>(p, projection, n_idx[i]);
      if constexpr (kScaled)
        own.scales[i] = p.weight_scales[projection] ? p.weight_scales[projection][n_idx[i]] : 1.0f;
    }
    if (!p.gate) return own;

    const auto values = [&](const Matrix& matrix, int row) {
      const T* from = row_of<T>(matrix, row);
      return Floats<4>{from[n_idx[0]], from[n_idx[1]], from[n_idx[2]], from[n_idx[3]]};
    };
    if (p.gate_table) own.gates[0] = values(p.gate_table, 0);
    if (has_per_row_gate(p)) return own;
    const int row = min(tile.m_start, p.m - 1) / p.rows_per_gate, boundary = (row + 1) * p.rows_per_gate;
    own.gates[1] = own.gates[0] + values(p.gate, row + (boundary < p.m));
    own.gates[0] = own.gates[0] + values(p.gate, row);
    own.gate_boundary = boundary - tile.m_start;
    return own;
  }

  __device__ __forceinline__ InputScales<kTileM>& input_scales() const {
    return shared.input_scales[4 * me + threadIdx.x / kWarpSize % 4];
  }

  template <class E, int kHalves, class Sums>
  __device__ __forceinline__ void mainloop(Sums& sums, int count, bool hands_over) {
    PipelineState<kStages> previous;
#pragma unroll 1
    for (int k_tile = 0; k_tile < count; ++k_tile, previous = state, state.advance()) {
      shared.pipeline.consumer_wait(state);
      issue<E, kHalves>(sums, shared.stages[state.stage]);
      if (k_tile == count - 1 && hands_over) {
        ptx::named_barrier_arrive(kTensorCoresFree + 1 - me, 2 * ptx::kWarpgroupSize);
      }
      ptx::wgmma_wait<1>();
      if (k_tile > 0) release(previous);
    }
    ptx::wgmma_wait<0>();
    sums.fence_operand();
    release(previous);
  }

  template <class E, int kHalves, class Sums>
  __device__ __forceinline__ void issue(Sums& sums, const Stage& stage) {
    const auto weights = ptx::WgmmaDescriptor::at(stage.weights[me % kStageTiles][0].address());
    const auto x = ptx::WgmmaDescriptor::at(stage.x.address());
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < kTileK / 16; ++k) {
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        const auto& tile = stage.weights[0][0];
        const ptx::WgmmaDescriptor own = weights + (half * sizeof(tile) + tile.step_bytes(k, kDgrad));
        if constexpr (kDgrad) {
          ptx::wgmma<E, false, true>(sums.halves[half], own, x + stage.x.step_bytes(k), true);
        } else {
          ptx::wgmma<E>(sums.halves[half], own, x + stage.x.step_bytes(k), true);
        }
      }
    }
    ptx::wgmma_commit();
  }

  // Any block's producer may write this stage next, so all of them hear of it.
  __device__ __forceinline__ void release(PipelineState<kStages> used) const {
    const uint32_t lane = threadIdx.x % kWarpSize;
    ptx::mbarrier_arrive_cluster(ptx::shared_address(&shared.pipeline.empty[used.stage]), lane % kCluster,
                                 lane < kCluster);
  }

  __device__ __forceinline__ void epilogue(const ColumnValues& own) {
    if constexpr (!kDgrad) acc.activate(p.activation, p.glu);
    acquire_staging();
    if constexpr (!kDgrad) gate_and_add(own);
    if (has_fp8_output(p)) {
      acc.stage_quantized(shared.staged, shared.output_scales.inverses);
    } else {
      acc.stage(shared.staged);
    }
    release_staging();
  }

  __device__ __forceinline__ void gate_and_add(const ColumnValues& own) {
    if (has_per_row_gate(p)) {
      acc.combine_staged(shared.staged, [&](float value, float gate, int column) {
        return value * (gate + own.gates[0][column]);
      });
      release_staging();
      acquire_staging();
    } else if (p.gate) {
      acc.gate(own.gates, own.gate_boundary);
    }
    if (p.residual)
      acc.combine_staged(shared.staged, [](float value, float residual, int) { return value + residual; });
  }

  __device__ __forceinline__ void acquire_staging() {
    ptx::mbarrier_wait(staging_full(me), staging_phase);
    staging_phase ^= 1;
  }

  __device__ __forceinline__ void release_staging() const {
    ptx::fence_proxy_async();
    ptx::mbarrier_arrive(staging_done());
  }
};

template <class Block>
__global__ __cluster_dims__(kCluster, 1, 1)
    __launch_bounds__(Block::kThreads, 1) void wgmma_linear(const __grid_constant__ typename Block::Params p,
                                                            const __grid_constant__ typename Block::Maps maps,
                                                            const __grid_constant__ LoraTiles lora,
                                                            const __grid_constant__ TileScheduler scheduler) {
  const Block block{p, maps, lora, scheduler, swizzled_shared<typename Block::Shared>()};
  const int warp =
      __shfl_sync(kFullWarp, threadIdx.x / kWarpSize, 0);  // tells the compiler that it is uniform

  if (threadIdx.x == 0) {
    for (const CUtensorMap* map : {&block.first_x(), maps.weights, maps.outputs})
      ptx::prefetch_tensor_map(*map);
    block.init_barriers();
  }
  __syncthreads();
  ptx::cluster_sync();
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();

  // No block may leave while another can still write to it.
  if (warp < 4) {
    ptx::setmaxnreg_dec<Block::kProducerRegisters>();
    if (threadIdx.x == 0) block.produce();
    if (warp == 1) typename Block::EpilogueWarp(block).run();
    ptx::cluster_sync();
  } else {
    ptx::setmaxnreg_inc<Block::kConsumerRegisters>();
    typename Block::Consumer(block, warp / 4 - 1).run();
    ptx::cluster_sync();
  }
}

template <class T, class Tiles, class P>
Status launch_wgmma(const P& p, const DeviceFacts& device, Stream stream) {
  using Block = WgmmaLinear<T, Tiles, P>;
  typename Block::Maps maps;
  LoraTiles lora;
  Status status = make_maps(&maps, p, {Tiles::kTileM, kHalfN, Tiles::kTileM});
  if (status.ok()) status = lora.describe(p, Tiles::kTileM);
  if (!status.ok()) return status;

  constexpr int kUnitM = kConsumersPerStage<Tiles> * Tiles::kTileM;
  const int group_tiles =
      std::clamp<int64_t>(Tiles::kGroupBytes / (int64_t{2} * kUnitM * p.k), Tiles::kGroupTiles, 64);
  const TileScheduler scheduler(p, kUnitM, group_tiles, kUnitTiles);
  const uint32_t clusters = std::min<uint32_t>(scheduler.units(), device.multiprocessors / kCluster);
  const LaunchShape shape{dim3(clusters * kCluster), dim3(Block::kThreads), Block::kSharedBytes};
  return launch<wgmma_linear<Block>>(shape, stream, p, maps, lora, scheduler);
}

template <class P>
Status launch_planned_wgmma(const P& p, const Plan& plan, const DeviceFacts& device, Stream stream) {
  return dispatch_half_dtype(p.dtype, [&](auto element) {
    using T = decltype(element);
    Status status{"the plan's tile is not compiled"};
    for_each_wgmma_tiles<P>([&](auto tiles) {
      if (tiles.kTileM == plan.tile_m && tiles.kCooperative == plan.cooperative)
        status = launch_wgmma<T, decltype(tiles)>(p, device, stream);
    });
    return status;
  });
}

}  // namespace ltx::gemm
