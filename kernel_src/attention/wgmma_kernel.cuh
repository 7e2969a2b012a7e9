// Attention on Hopper. One warp feeds tiles through TMA; each consumer warpgroup takes 64 queries through
// all their keys with wgmma, last key first, so that the tiles that need masking come at the start.
#pragma once

#include "attention/fp8_scale.cuh"
#include "attention/softmax.cuh"
#include "attention/tensor_maps.cuh"
#include "attention/tile_scheduler.cuh"
#include "attention/tiles.h"
#include "device/pipeline.cuh"
#include "device/swizzled_tile.cuh"
#include "ptx/pdl.cuh"

namespace ltx::attention {

template <class T, class Tiles, bool kKeyBias>
struct WgmmaAttention {
  static constexpr bool kHasKeyBias = kKeyBias;
  static constexpr int D = Tiles::kHeadDim;
  static constexpr int kBlockN = Tiles::kBlockN;
  static constexpr int kStages = Tiles::kStages;
  static constexpr int kWarpgroups = Tiles::kWarpgroups;
  static constexpr int kBlockM = 64 * kWarpgroups;
  static constexpr int kConsumerWarps = 4 * kWarpgroups;
  static constexpr int kThreads = ptx::kWarpgroupSize * (kWarpgroups + 1);
  static constexpr int kProducerRegisters = kWarpgroups == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters = kWarpgroups == 2 ? 232 : kWarpgroups == 3 ? 160 : 112;

  using QueryTile = SwizzledTile<kBlockM, D>;
  using KeyTile = SwizzledTile<kBlockN, D>;
  using OutputTile = SwizzledTile<kWarpRows, D>;

  struct Shared {
    QueryTile q[Tiles::kQueryStages];
    KeyTile k[kStages], v[kStages];
    OutputTile out[kConsumerWarps];
    float2 bias[kStages][kBlockN / 2];  // travels with k
    Pipeline<Tiles::kQueryStages> q_pipeline;
    Pipeline<kStages> k_pipeline, v_pipeline;
  };
  static_assert(offsetof(Shared, v_pipeline) + sizeof(Shared::v_pipeline) <= wgmma_shared_bytes<Tiles>());

  const Params& p;
  const TensorMaps& maps;
  const TileScheduler& scheduler;
  Shared& shared;

  // Calls body(work, keys, key tiles) for each tile of queries that falls to this block.
  template <class Body>
  __device__ __forceinline__ void for_each_work(Body body) const {
    for (uint32_t wave = 0, tile; (tile = TileScheduler::tile_in_wave(wave)) < scheduler.tiles(); ++wave) {
      const WorkTile work = scheduler.work(tile);
      const SeqlenInfo keys(p, work.sample);
      body(work, keys, keys.n_block_range<kBlockN>(work.queries));
    }
  }

  // One thread.
  __device__ __forceinline__ void load_tiles() const {
    PipelineState<Tiles::kQueryStages> q_state;
    PipelineState<kStages> k_state, v_state;
    for_each_work([&](const WorkTile& work, const SeqlenInfo&, Range tiles) {
      const auto load = [&](auto& pipeline, auto& stages, const CUtensorMap& map,
                            PipelineState<kStages>& state, int tile) {
        stages[state.stage].load(map, tile * kBlockN, work.kv_head, work.sample,
                                 pipeline.producer_acquire(state));
        state.advance();
      };
      // In the order of use: a tile's values are needed together with the next tile's keys.
      load(shared.k_pipeline, shared.k, maps.k, k_state, tiles.end - 1);
      shared.q[q_state.stage].load(maps.q, work.queries.begin, work.head, work.sample,
                                   shared.q_pipeline.producer_acquire(q_state));
      q_state.advance();
#pragma unroll 1
      for (int tile = tiles.end - 1; tile >= tiles.begin; --tile) {
        if (tile > tiles.begin) load(shared.k_pipeline, shared.k, maps.k, k_state, tile - 1);
        load(shared.v_pipeline, shared.v, maps.v, v_state, tile);
      }
    });
  }

  // One warp. It turns any kind of key mask into floats, once for all the consumers.
  __device__ __forceinline__ void load_bias() const {
    PipelineState<kStages> state;
    for_each_work([&](const WorkTile& work, const SeqlenInfo&, Range tiles) {
      const MaskRow row(p.mask, work.sample, work.head, 0);
#pragma unroll 1
      for (int tile = tiles.end - 1; tile >= tiles.begin; --tile, state.advance()) {
        const uint32_t full = shared.k_pipeline.producer_acquire(state);
#pragma unroll 1
        for (int pair = threadIdx.x % kWarpSize; pair < kBlockN / 2; pair += kWarpSize) {
          const int key = tile * kBlockN + 2 * pair;
          shared.bias[state.stage][pair] = {row.bias(p.mask, min(key, p.seqlen_k - 1)),
                                            row.bias(p.mask, min(key + 1, p.seqlen_k - 1))};
        }
        ptx::mbarrier_arrive(full);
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
    if (warp / 4 == kWarpgroups - 1) pingpong_arrive();  // the first warpgroup goes first
    for_each_work(
        [&](const WorkTile& work, const SeqlenInfo& keys, Range tiles) { attend(work, keys, tiles); });
    if (warp / 4 == 0) pingpong_sync();  // takes the last turn that was handed on
    ptx::tma_store_wait();
  }

 private:
  static constexpr int kFirstPingPongBarrier = 1;
  static constexpr int kFirstOwnBarrier = kFirstPingPongBarrier + kWarpgroups;

  const int warp;
  PipelineState<Tiles::kQueryStages> q_state;
  PipelineState<kStages> k_state, v_state;
  float scores[kBlockN / 2];
  uint32_t probs[kBlockN / 4];
  float out[D / 2];

  __device__ __forceinline__ void attend(const WorkTile& work, const SeqlenInfo& keys, Range tiles) {
    const ScoreScale scale(p, kKeyBias);
    const int first_query = work.queries.begin + kWarpRows * warp;
    Softmax<T> softmax;

    shared.q_pipeline.consumer_wait(q_state);
    shared.k_pipeline.consumer_wait(k_state);
    pingpong_sync();
    issue_qk();
    pingpong_arrive();
    ptx::wgmma_wait<0>();
    take_scores(keys, first_query, tiles.end - 1);
    softmax.step(scores, scale, probs);
#pragma unroll
    for (float& value : out) value = 0.0f;
    if (p.kv_lengths) clear_values_from(keys.length - (tiles.end - 1) * kBlockN);

#pragma unroll 1
    for (int tile = tiles.end - 2; tile >= tiles.begin; --tile) {
      shared.k_pipeline.consumer_wait(k_state);
      shared.v_pipeline.consumer_wait(v_state);
      pingpong_sync();
      issue_qk();
      issue_pv();
      pingpong_arrive();
      if constexpr (Tiles::kIntraWGOverlap) {
        ptx::wgmma_wait<1>();
      } else {
        finish_pv();
      }
      take_scores(keys, first_query, tile);

      uint32_t next_probs[kBlockN / 4];
      RowFactors rescale;
      const bool kept = Tiles::kLazyMax && softmax.try_lazy_step(scores, scale, next_probs);
      if (!kept) rescale = softmax.step(scores, scale, next_probs);
      if constexpr (Tiles::kIntraWGOverlap) {
        ptx::fence_operand(next_probs);
        finish_pv();
      }
      if (!kept) rescale.apply(out);
      // A plain copy would be optimised away, and ptxas then waits for every wgmma where it is issued.
      const uint32_t opaque_zero = Tiles::kIntraWGOverlap ? blockIdx.z : 0;
#pragma unroll
      for (int i = 0; i < kBlockN / 4; ++i) probs[i] = next_probs[i] + opaque_zero;
    }
    shared.q_pipeline.consumer_release(q_state);
    q_state.advance();

    shared.v_pipeline.consumer_wait(v_state);
    issue_pv();
    const RowFactors normalize = softmax.finalize();
    const float inverse_scale = writes_fp8() ? publish_scale(work, first_query) : 1.0f;
    softmax.write_lse_rows(p, work.sample, work.head, first_query + thread_first_row(), scale);
    finish_pv();
    normalize.apply(out);
    store_output(work, first_query, inverse_scale);
  }

  __device__ __forceinline__ void pingpong_sync() const {
    if constexpr (Tiles::kPingPong)
      ptx::named_barrier_sync(kFirstPingPongBarrier + warp / 4, 2 * ptx::kWarpgroupSize);
  }

  __device__ __forceinline__ void pingpong_arrive() const {
    const int next = warp / 4 == kWarpgroups - 1 ? 0 : warp / 4 + 1;
    if constexpr (Tiles::kPingPong)
      ptx::named_barrier_arrive(kFirstPingPongBarrier + next, 2 * ptx::kWarpgroupSize);
  }

  // S = Q K^T
  __device__ __forceinline__ void issue_qk() {
    const auto q =
        ptx::WgmmaDescriptor::at(shared.q[q_state.stage].address() + warp / 4 * 64 * ptx::kSwizzleBytes);
    const auto k = ptx::WgmmaDescriptor::at(shared.k[k_state.stage].address());
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < D / 16; ++step) {
      ptx::wgmma<T>(scores, q + QueryTile::step_bytes(step), k + KeyTile::step_bytes(step), step > 0);
    }
    ptx::wgmma_commit();
  }

  // Once the scores are done: masks them, and gives back the keys.
  __device__ __forceinline__ void take_scores(const SeqlenInfo& keys, int first_query, int tile) {
    ptx::fence_operand(scores);
    if constexpr (kKeyBias) {
#pragma unroll
      for (int i = 0; i < kBlockN / 2; i += 2) {
        const float2 bias = shared.bias[k_state.stage][(thread_first_column() + column_of(i)) / 2];
        scores[i] = fmaf(scores[i], p.scale.usual, bias.x);
        scores[i + 1] = fmaf(scores[i + 1], p.scale.usual, bias.y);
      }
    }
    shared.k_pipeline.consumer_release(k_state, kKeyBias);
    k_state.advance();
    if (!keys.is_unmasked({first_query, first_query + kWarpRows}, {tile * kBlockN, (tile + 1) * kBlockN})) {
      const int query = first_query + thread_first_row();
      mask_outside(scores, tile * kBlockN, keys.key_range(query), keys.key_range(query + 8));
    }
  }

  // A KV cache may hold NaN past its length, and a P of zero does not cancel that.
  __device__ __forceinline__ void clear_values_from(int first_row) const {
    if (first_row >= kBlockN) return;
    shared.v_pipeline.consumer_wait(v_state);
#pragma unroll 1
    for (int chunk = 8 * first_row + threadIdx.x % ptx::kWarpgroupSize; chunk < 8 * kBlockN;
         chunk += ptx::kWarpgroupSize) {
#pragma unroll
      for (auto& slab : shared.v[v_state.stage].chunks) slab[chunk / 8][chunk % 8] = {};
    }
    ptx::fence_proxy_async();
    ptx::named_barrier_sync(kFirstOwnBarrier + warp / 4, ptx::kWarpgroupSize);
  }

  // O += P V
  __device__ __forceinline__ void issue_pv() {
    const auto v = ptx::WgmmaDescriptor::at(shared.v[v_state.stage].address(), KeyTile::kSlabBytes);
    ptx::fence_operand(out);
    ptx::fence_operand(probs);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kBlockN / 16; ++step) {
      ptx::wgmma<T, true>(out, probs + 4 * step, v + 16 * step * ptx::kSwizzleBytes, true);
    }
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void finish_pv() {
    ptx::wgmma_wait<0>();
    ptx::fence_operand(out);
    ptx::fence_operand(probs);
    shared.v_pipeline.consumer_release(v_state);
    v_state.advance();
  }

  __device__ __forceinline__ bool writes_fp8() const { return !kKeyBias && p.out_scales; }

  // The first head writes the scale of an e4m3 output. Returns its inverse.
  __device__ __forceinline__ float publish_scale(const WorkTile& work, int first_query) const {
    const float scale = output_scale(p, work.sample);
    const int lane = threadIdx.x % kWarpSize, query = first_query + lane;
    if (work.head == 0 && lane < kWarpRows && query < p.seqlen_q) {
      p.out_scales[work.sample * p.seqlen_q + query] = scale;
    }
    return ptx::reciprocal(scale);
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
      ptx::stmatrix(tile.address(lane % 16, 2 * step + lane / 16), words);
    }
  }

  // Each warp stores its own rows, so no warp waits for another.
  __device__ __forceinline__ void store_output(const WorkTile& work, int first_query,
                                               float inverse_scale) const {
    const OutputTile& tile = shared.out[warp];
    const int lane = threadIdx.x % kWarpSize;
    ptx::tma_store_wait();
    __syncwarp();
    writes_fp8() ? stage_quantized(tile, lane, inverse_scale) : tile.template stage<T>(out);
    ptx::fence_proxy_async();
    __syncwarp();
    if (lane == 0) {
#pragma unroll
      for (int slab = 0; slab < OutputTile::kSlabs; ++slab) {
        if (slab > 0 && writes_fp8()) break;
        ptx::tma_store(maps.out, {64 * slab, first_query, work.head, work.sample},
                       tile.address() + slab * OutputTile::kSlabBytes);
      }
      ptx::tma_store_commit();
    }
  }
};

template <class Block>
__global__ __launch_bounds__(Block::kThreads,
                             1) void wgmma_attention(const __grid_constant__ Params p,
                                                     const __grid_constant__ TensorMaps maps,
                                                     const __grid_constant__ TileScheduler scheduler) {
  extern __shared__ __align__(1024) char wgmma_memory[];
  auto& shared = *reinterpret_cast<typename Block::Shared*>(wgmma_memory);
  const Block block{p, maps, scheduler, shared};
  const int warp =
      __shfl_sync(kFullWarp, threadIdx.x / kWarpSize, 0);  // tells the compiler that it is uniform

  if (threadIdx.x == 0) {
    for (const CUtensorMap* map : {&maps.k, &maps.q, &maps.v, &maps.out}) ptx::prefetch_tensor_map(*map);
    shared.q_pipeline.init(1, Block::kConsumerWarps);
    constexpr int kBiasLanes = Block::kHasKeyBias ? kWarpSize : 0;
    shared.k_pipeline.init(1 + kBiasLanes, Block::kConsumerWarps * max(kBiasLanes, 1));
    shared.v_pipeline.init(1, Block::kConsumerWarps);
    ptx::fence_proxy_async();
  }
  __syncthreads();
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();

  if (warp < 4) {
    ptx::setmaxnreg_dec<Block::kProducerRegisters>();
    if (threadIdx.x == 0) block.load_tiles();
    if (Block::kHasKeyBias && warp == 1) block.load_bias();
  } else {
    ptx::setmaxnreg_inc<Block::kConsumerRegisters>();
    typename Block::Consumer(block, warp - 4).run();
  }
}

template <class T, class Tiles, bool kKeyBias>
Status launch_wgmma(const Params& p, const DeviceFacts& device, Stream stream) {
  using Block = WgmmaAttention<T, Tiles, kKeyBias>;
  TensorMaps maps;
  Status status = make_maps(&maps, p, {Block::kBlockM, Block::kBlockN, kWarpRows});
  if (status.ok() && p.out_scales) status = launch_find_amax<T>(p, stream);
  if (!status.ok()) return status;

  const TileScheduler scheduler(p, Block::kBlockM, device);
  const uint32_t blocks =
      Tiles::kPersistent ? std::min<uint32_t>(scheduler.tiles(), device.multiprocessors) : scheduler.tiles();
  const LaunchShape shape{dim3(blocks), dim3(Block::kThreads), wgmma_shared_bytes<Tiles>()};
  return launch<wgmma_attention<Block>>(shape, stream, p, maps, scheduler);
}

}  // namespace ltx::attention
