// Attention on Hopper. One warp feeds tiles through TMA; each consumer warpgroup takes 64 queries through
// all their keys with wgmma, last key first, so that the tiles that need masking come at the start.
#pragma once

#include "attention/fp8_scale.cuh"
#include "attention/scheduler.cuh"
#include "attention/softmax.cuh"
#include "attention/tensor_maps.cuh"
#include "attention/tiles.h"
#include "device/pipeline.cuh"
#include "device/swizzled_tile.cuh"
#include "ptx/grid_dependency.cuh"

namespace ltx::attention {

template <class T, class Tiles, bool kKeyBias>
struct WgmmaAttention {
  static constexpr bool kHasKeyBias = kKeyBias;
  static constexpr int D = Tiles::kHeadSize;
  static constexpr int kKeys = Tiles::kKeys;
  static constexpr int kStages = Tiles::kStages;
  static constexpr int kWarpgroups = Tiles::kWarpgroups;
  static constexpr int kQueries = 64 * kWarpgroups;
  static constexpr int kConsumerWarps = 4 * kWarpgroups;
  static constexpr int kThreads = ptx::kWarpgroupSize * (kWarpgroups + 1);
  static constexpr int kProducerRegisters = kWarpgroups == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters = kWarpgroups == 2 ? 232 : kWarpgroups == 3 ? 160 : 112;

  using QueryTile = SwizzledTile<kQueries, D>;
  using KeyTile = SwizzledTile<kKeys, D>;
  using OutputTile = SwizzledTile<kWarpRows, D>;

  struct Shared {
    QueryTile q[Tiles::kQueryStages];
    KeyTile k[kStages], v[kStages];
    OutputTile out[kConsumerWarps];
    float2 bias[kStages][kKeys / 2];  // travels with k
    Pipeline<Tiles::kQueryStages> q_ring;
    Pipeline<kStages> k_ring, v_ring;
  };
  static_assert(offsetof(Shared, v_ring) + sizeof(Shared::v_ring) <= wgmma_shared_bytes<Tiles>());

  const Params& p;
  const TensorMaps& maps;
  const Scheduler& scheduler;
  Shared& shared;

  // Calls body(work, keys, key tiles) for each tile of queries that falls to this block.
  template <class Body>
  __device__ __forceinline__ void for_each_work(Body body) const {
    for (uint32_t round = 0, tile; (tile = Scheduler::tile_in_round(round)) < scheduler.tiles(); ++round) {
      const Work work = scheduler.work(tile);
      const Keys keys(p, work.sample);
      body(work, keys, keys.tiles_seen_by<kKeys>(work.queries));
    }
  }

  // One thread.
  __device__ __forceinline__ void load_tiles() const {
    Cursor<Tiles::kQueryStages> q_at;
    Cursor<kStages> k_at, v_at;
    for_each_work([&](const Work& work, const Keys&, Range tiles) {
      const auto load = [&](auto& ring, auto& stages, const CUtensorMap& map, Cursor<kStages>& at, int tile) {
        stages[at.stage].load(map, tile * kKeys, work.kv_head, work.sample, ring.acquire(at));
        at.advance();
      };
      // In the order of use: a tile's values are needed together with the next tile's keys.
      load(shared.k_ring, shared.k, maps.k, k_at, tiles.end - 1);
      shared.q[q_at.stage].load(maps.q, work.queries.begin, work.head, work.sample,
                                shared.q_ring.acquire(q_at));
      q_at.advance();
#pragma unroll 1
      for (int tile = tiles.end - 1; tile >= tiles.begin; --tile) {
        if (tile > tiles.begin) load(shared.k_ring, shared.k, maps.k, k_at, tile - 1);
        load(shared.v_ring, shared.v, maps.v, v_at, tile);
      }
    });
  }

  // One warp. It turns any kind of key mask into floats, once for all the consumers.
  __device__ __forceinline__ void load_bias() const {
    Cursor<kStages> at;
    for_each_work([&](const Work& work, const Keys&, Range tiles) {
      const MaskRow row(p.mask, work.sample, work.head, 0);
#pragma unroll 1
      for (int tile = tiles.end - 1; tile >= tiles.begin; --tile, at.advance()) {
        const uint32_t full = shared.k_ring.acquire(at);
#pragma unroll 1
        for (int pair = threadIdx.x % kWarpSize; pair < kKeys / 2; pair += kWarpSize) {
          const int key = tile * kKeys + 2 * pair;
          shared.bias[at.stage][pair] = {row.bias(p.mask, min(key, p.keys - 1)),
                                         row.bias(p.mask, min(key + 1, p.keys - 1))};
        }
        ptx::arrive(full);
      }
    });
  }

  class Consumer;
};

template <class T, class Tiles, bool kKeyBias>
class WgmmaAttention<T, Tiles, kKeyBias>::Consumer : WgmmaAttention {
 public:
  __device__ __forceinline__ Consumer(const WgmmaAttention& block, int warp)
      : WgmmaAttention(block), warp(warp) {}

  __device__ __forceinline__ void run() {
    if (warp / 4 == kWarpgroups - 1) end_turn();  // the first warpgroup goes first
    for_each_work([&](const Work& work, const Keys& keys, Range tiles) { attend(work, keys, tiles); });
    if (warp / 4 == 0) begin_turn();  // takes the last turn that was handed on
    ptx::wait_for_store_sources();
  }

 private:
  static constexpr int kFirstTurnBarrier = 1;
  static constexpr int kFirstOwnBarrier = kFirstTurnBarrier + kWarpgroups;

  const int warp;
  Cursor<Tiles::kQueryStages> q_at;
  Cursor<kStages> k_at, v_at;
  float scores[kKeys / 2];
  uint32_t weights[kKeys / 4];
  float out[D / 2];

  __device__ __forceinline__ void attend(const Work& work, const Keys& keys, Range tiles) {
    const ScoreScale scale(p, kKeyBias);
    const int first_query = work.queries.begin + kWarpRows * warp;
    Softmax<T> softmax;

    shared.q_ring.wait_until_full(q_at);
    shared.k_ring.wait_until_full(k_at);
    begin_turn();
    issue_scores();
    end_turn();
    ptx::wait_for_products<0>();
    take_scores(keys, first_query, tiles.end - 1);
    softmax.step(scores, scale, weights);
#pragma unroll
    for (float& value : out) value = 0.0f;
    if (p.kv_lengths) clear_values_from(keys.length - (tiles.end - 1) * kKeys);

#pragma unroll 1
    for (int tile = tiles.end - 2; tile >= tiles.begin; --tile) {
      shared.k_ring.wait_until_full(k_at);
      shared.v_ring.wait_until_full(v_at);
      begin_turn();
      issue_scores();
      issue_values();
      end_turn();
      if constexpr (Tiles::kPipelined) {
        ptx::wait_for_products<1>();
      } else {
        finish_values();
      }
      take_scores(keys, first_query, tile);

      uint32_t next_weights[kKeys / 4];
      RowFactors shrink;
      const bool kept = Tiles::kLazyMax && softmax.try_lazy_step(scores, next_weights);
      if (!kept) shrink = softmax.step(scores, scale, next_weights);
      if constexpr (Tiles::kPipelined) {
        ptx::pin(next_weights);
        finish_values();
      }
      if (!kept) shrink.apply(out);
      // A plain copy would be optimised away, and ptxas then waits for every product where it is issued.
      const uint32_t opaque_zero = Tiles::kPipelined ? blockIdx.z : 0;
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) weights[i] = next_weights[i] + opaque_zero;
    }
    shared.q_ring.release(q_at);
    q_at.advance();

    shared.v_ring.wait_until_full(v_at);
    issue_values();
    const RowFactors normalize = softmax.finish();
    const float inverse_scale = writes_fp8() ? publish_scale(work, first_query) : 1.0f;
    softmax.write_lse_rows(p, work.sample, work.head, first_query + thread_first_row(), scale);
    finish_values();
    normalize.apply(out);
    store_output(work, first_query, inverse_scale);
  }

  __device__ __forceinline__ void begin_turn() const {
    if constexpr (Tiles::kPingPong) ptx::sync_named(kFirstTurnBarrier + warp / 4, 2 * ptx::kWarpgroupSize);
  }

  __device__ __forceinline__ void end_turn() const {
    const int next = warp / 4 == kWarpgroups - 1 ? 0 : warp / 4 + 1;
    if constexpr (Tiles::kPingPong) ptx::arrive_named(kFirstTurnBarrier + next, 2 * ptx::kWarpgroupSize);
  }

  // scores = q k^T
  __device__ __forceinline__ void issue_scores() {
    const auto q = ptx::Descriptor::at(shared.q[q_at.stage].address() + warp / 4 * 64 * ptx::kSwizzleBytes);
    const auto k = ptx::Descriptor::at(shared.k[k_at.stage].address());
    ptx::begin_products();
#pragma unroll
    for (int step = 0; step < D / 16; ++step) {
      ptx::wgmma<T>(scores, q + QueryTile::step_bytes(step), k + KeyTile::step_bytes(step), step > 0);
    }
    ptx::commit_products();
  }

  // Once the scores are done: masks them, and gives back the keys.
  __device__ __forceinline__ void take_scores(const Keys& keys, int first_query, int tile) {
    ptx::pin(scores);
    if constexpr (kKeyBias) {
#pragma unroll
      for (int i = 0; i < kKeys / 2; i += 2) {
        const float2 bias = shared.bias[k_at.stage][(thread_first_column() + column_of(i)) / 2];
        scores[i] = fmaf(scores[i], p.scale * kLog2E, bias.x);
        scores[i + 1] = fmaf(scores[i + 1], p.scale * kLog2E, bias.y);
      }
    }
    shared.k_ring.release(k_at, kKeyBias);
    k_at.advance();
    if (!keys.all_see_all({first_query, first_query + kWarpRows}, {tile * kKeys, (tile + 1) * kKeys})) {
      const int query = first_query + thread_first_row();
      hide_unseen(scores, tile * kKeys, keys.seen_by(query), keys.seen_by(query + 8));
    }
  }

  // A cache may hold NaN past its length, and a weight of zero does not cancel that.
  __device__ __forceinline__ void clear_values_from(int first_row) const {
    if (first_row >= kKeys) return;
    shared.v_ring.wait_until_full(v_at);
#pragma unroll 1
    for (int chunk = 8 * first_row + threadIdx.x % ptx::kWarpgroupSize; chunk < 8 * kKeys;
         chunk += ptx::kWarpgroupSize) {
#pragma unroll
      for (auto& slab : shared.v[v_at.stage].chunks) slab[chunk / 8][chunk % 8] = {};
    }
    ptx::fence_for_async_readers();
    ptx::sync_named(kFirstOwnBarrier + warp / 4, ptx::kWarpgroupSize);
  }

  // out += weights v
  __device__ __forceinline__ void issue_values() {
    const auto v = ptx::Descriptor::at(shared.v[v_at.stage].address(), KeyTile::kSlabBytes);
    ptx::pin(out);
    ptx::pin(weights);
    ptx::begin_products();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      ptx::wgmma<T, true>(out, weights + 4 * step, v + 16 * step * ptx::kSwizzleBytes, true);
    }
    ptx::commit_products();
  }

  __device__ __forceinline__ void finish_values() {
    ptx::wait_for_products<0>();
    ptx::pin(out);
    ptx::pin(weights);
    shared.v_ring.release(v_at);
    v_at.advance();
  }

  __device__ __forceinline__ bool writes_fp8() const { return !kKeyBias && p.out_scales; }

  // The first head writes the scale of an e4m3 output. Returns its inverse.
  __device__ __forceinline__ float publish_scale(const Work& work, int first_query) const {
    const float scale = output_scale(p, work.sample);
    const int lane = threadIdx.x % kWarpSize, query = first_query + lane;
    if (work.head == 0 && lane < kWarpRows && query < p.queries) {
      p.out_scales[work.sample * p.queries + query] = scale;
    }
    return ptx::reciprocal(scale);
  }

  __device__ __forceinline__ void stage(const OutputTile& tile, int lane) const {
#pragma unroll
    for (int step = 0; step < D / 16; ++step) {
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) words[i] = pack_pair<T>(out[8 * step + 2 * i], out[8 * step + 2 * i + 1]);
      ptx::store_matrices(tile.address(lane % 16, 2 * step + lane / 16), words);
    }
  }

  // As e4m3, in the first slab. Of 16 columns a lane has two pairs, and stmatrix wants four neighbours.
  __device__ __forceinline__ void stage_quantized(const OutputTile& tile, int lane,
                                                  float inverse_scale) const {
    const int even_lane = lane / 4 * 4 + lane % 2 * 2;
    const uint32_t bytes = lane % 4 < 2 ? 0x5410 : 0x7632;
#pragma unroll
    for (int step = 0; step < D / 32; ++step) {
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int at = 16 * step + i / 2 * 8 + i % 2 * 2;
        const Floats<4> four = Floats<4>{out[at], out[at + 1], out[at + 4], out[at + 5]} * inverse_scale;
        const uint32_t own = pack_four_fp8(four.values);
        words[i] = __byte_perm(__shfl_sync(kFullWarp, own, even_lane),
                               __shfl_sync(kFullWarp, own, even_lane + 1), bytes);
      }
      ptx::store_matrices(tile.address(lane % 16, 2 * step + lane / 16), words);
    }
  }

  // Each warp stores its own rows, so no warp waits for another.
  __device__ __forceinline__ void store_output(const Work& work, int first_query, float inverse_scale) const {
    const OutputTile& tile = shared.out[warp];
    const int lane = threadIdx.x % kWarpSize;
    ptx::wait_for_store_sources();
    __syncwarp();
    writes_fp8() ? stage_quantized(tile, lane, inverse_scale) : stage(tile, lane);
    ptx::fence_for_async_readers();
    __syncwarp();
    if (lane == 0) {
#pragma unroll
      for (int slab = 0; slab < OutputTile::kSlabs; ++slab) {
        if (slab > 0 && writes_fp8()) break;
        ptx::store_box(maps.out, {64 * slab, first_query, work.head, work.sample},
                       tile.address() + slab * OutputTile::kSlabBytes);
      }
      ptx::commit_stores();
    }
  }
};

template <class Block>
__global__ __launch_bounds__(Block::kThreads,
                             1) void wgmma_attention(const __grid_constant__ Params p,
                                                     const __grid_constant__ TensorMaps maps,
                                                     const __grid_constant__ Scheduler scheduler) {
  extern __shared__ __align__(1024) char wgmma_memory[];
  auto& shared = *reinterpret_cast<typename Block::Shared*>(wgmma_memory);
  const Block block{p, maps, scheduler, shared};
  const int warp =
      __shfl_sync(kFullWarp, threadIdx.x / kWarpSize, 0);  // tells the compiler that it is uniform

  if (threadIdx.x == 0) {
    for (const CUtensorMap* map : {&maps.k, &maps.q, &maps.v, &maps.out}) ptx::prefetch_map(*map);
    shared.q_ring.init(1, Block::kConsumerWarps);
    constexpr int kBiasLanes = Block::kHasKeyBias ? kWarpSize : 0;
    shared.k_ring.init(1 + kBiasLanes, Block::kConsumerWarps * max(kBiasLanes, 1));
    shared.v_ring.init(1, Block::kConsumerWarps);
    ptx::fence_for_async_readers();
  }
  __syncthreads();
  ptx::release_next_grid();
  ptx::wait_for_prior_grid();

  if (warp < 4) {
    ptx::shrink_registers<Block::kProducerRegisters>();
    if (threadIdx.x == 0) block.load_tiles();
    if (Block::kHasKeyBias && warp == 1) block.load_bias();
  } else {
    ptx::grow_registers<Block::kConsumerRegisters>();
    typename Block::Consumer(block, warp - 4).run();
  }
}

template <class T, class Tiles, bool kKeyBias>
Status launch_wgmma(const Params& p, const DeviceFacts& device, Stream stream) {
  using Block = WgmmaAttention<T, Tiles, kKeyBias>;
  TensorMaps maps;
  Status status = make_maps(&maps, p, {Block::kQueries, Block::kKeys, kWarpRows});
  if (status.ok() && p.out_scales) status = launch_find_peaks<T>(p, stream);
  if (!status.ok()) return status;

  const Scheduler scheduler(p, Block::kQueries, device);
  const uint32_t blocks =
      Tiles::kPersistent ? std::min<uint32_t>(scheduler.tiles(), device.multiprocessors) : scheduler.tiles();
  const LaunchShape shape{dim3(blocks), dim3(Block::kThreads), wgmma_shared_bytes<Tiles>()};
  return launch<wgmma_attention<Block>>(shape, stream, p, maps, scheduler);
}

}  // namespace ltx::attention
