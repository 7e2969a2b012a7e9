// Attention in 8 bits on Hopper. One thread feeds tiles of K and V^T. Each consumer warpgroup keeps its 64
// queries in registers, and runs its softmax under the others' MMAs.
//
// Hopper adds e4m3 products in about 14 bits, which would lose most of a long row. So every tile starts from
// zero, and is added to the output in fp32 by the FMA that rescales it.
#pragma once

#include "attention/int8/prepare.cuh"
#include "attention/int8/query_rows.cuh"
#include "attention/int8/softmax.cuh"
#include "device/pipeline.cuh"
#include "device/swizzled_shared.cuh"
#include "device/swizzled_tile.cuh"

namespace ltx::attention {

template <class T, class Tiles>
struct Int8WgmmaAttention {
  static constexpr int D = Tiles::kHeadDim, kBlockN = kInt8BlockN, kStages = Tiles::kStages;
  static constexpr int kWarpgroups = Tiles::kWarpgroups, kBlockM = 64 * kWarpgroups;
  static constexpr int kThreads = ptx::kWarpgroupSize * (kWarpgroups + 1);
  static constexpr int kProducerRegisters = kWarpgroups == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters = kWarpgroups == 2 ? 232 : 160;
  static constexpr int kKeyRows = kBlockN * D / ptx::kSwizzleBytes;

  // A SwizzledTile counts its columns in pairs of bytes.
  struct Stage {
    SwizzledTile<kKeyRows, 64> k;
    SwizzledTile<D + Tiles::kOnesRows, 64> v;
  };

  struct Shared {
    Stage stages[kStages];
    Pipeline<kStages> pipeline;
  };
  static_assert(offsetof(Shared, pipeline) + sizeof(Shared::pipeline) <= Tiles::kSharedBytes);

  const Int8Params& p;
  const TileScheduler& scheduler;
  Shared& shared;

  // By the whole block.
  __device__ __forceinline__ void initialize() const {
    constexpr uint32_t kOnes = 0x38383838;  // in e4m3
    constexpr int kChunks = 8 * Tiles::kOnesRows;
    static_assert(kStages * kChunks <= kThreads);
    const int stage = threadIdx.x / kChunks, chunk = threadIdx.x % kChunks;
    if (stage < kStages)
      shared.stages[stage].v.chunks[0][D + chunk / 8][chunk % 8] = make_uint4(kOnes, kOnes, kOnes, kOnes);
    if (threadIdx.x == 0) shared.pipeline.init(1, 4 * kWarpgroups);
    ptx::fence_proxy_async();
    __syncthreads();
  }

  // Calls body(work, keys, key tiles) for each tile of queries that falls to this block.
  template <class Body>
  __device__ __forceinline__ void for_each_work(Body body) const {
    for (uint32_t wave = 0, tile; (tile = TileScheduler::tile_in_wave(wave)) < scheduler.tiles(); ++wave) {
      const WorkTile work = scheduler.work(tile);
      const SeqlenInfo keys(p, work.sample);
      body(work, keys, keys.n_block_range<kBlockN>(work.queries).end);
    }
  }

  // One thread.
  __device__ __forceinline__ void load_tiles() const {
    constexpr int kBytes = tile_bytes(D, true);
    PipelineState<kStages> state;
    for_each_work([&](const WorkTile& work, const SeqlenInfo&, int tiles) {
      const uint8_t* from = p.parts.tiles + kv_head_index(p, work) * p.key_tiles * kBytes;
#pragma unroll 1
      for (int tile = 0; tile < tiles; ++tile, from += kBytes, state.advance()) {
        const uint32_t full = shared.pipeline.producer_acquire(state);
        ptx::mbarrier_arrive_expect_tx(full, kBytes);
        ptx::bulk_load(shared.stages[state.stage].k.address(), from, kBytes, full);
      }
    });
  }

  class Consumer;
};

template <class T, class Tiles>
class Int8WgmmaAttention<T, Tiles>::Consumer : Int8WgmmaAttention {
 public:
  __device__ __forceinline__ Consumer(const Int8WgmmaAttention& block, int warp)
      : Int8WgmmaAttention(block), warp(warp) {}

  __device__ __forceinline__ void run() {
    for_each_work(
        [&](const WorkTile& work, const SeqlenInfo& keys, int tiles) { attend(work, keys, tiles); });
  }

 private:
  using Scores = uint32_t[kBlockN / 2];
  using Weights = uint32_t[kBlockN / 8];

  const int warp;
  PipelineState<kStages> state;
  uint32_t queries[D / 32][4];
  float out[D / 2], row_sums[2];

  __device__ __forceinline__ void attend(const WorkTile& work, const SeqlenInfo& keys, int tiles) {
    const int first_query = work.queries.begin + kWarpRows * warp;
    const RowFactors query_scales = quantize_queries<T, D>(p, work, first_query, queries);
    const float* key_scales = p.parts.key_scales + kv_head_index(p, work) * p.key_tiles;
    const int whole_tiles = max(keys.key_range(first_query).end, 0) / kBlockN;
    const auto factors_of = [&](float key_scale) {
      return RowFactors{{query_scales.rows[0] * fabsf(key_scale), query_scales.rows[1] * fabsf(key_scale)}};
    };
    ByteSoftmax softmax;
#pragma unroll
    for (float& value : out) value = 0.0f;
    row_sums[0] = row_sums[1] = 0.0f;

    float key_scale = key_scales[0];
    Scores scores;
    shared.pipeline.consumer_wait(state);
    issue_qk(scores, state);
    ptx::wgmma_wait<0>();
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile, state.advance()) {
      const float next_scale = key_scales[min(tile + 1, tiles - 1)];
      const RowFactors factors = factors_of(key_scale);
      Weights weights;
      RowFactors rescale;
      ptx::fence_operand(scores);
      if (tile < whole_tiles && key_scale > 0.0f) {
        rescale = softmax.step(scores, factors, weights);
      } else {
        float masked[kBlockN / 2];
#pragma unroll
        for (int i = 0; i < kBlockN / 2; ++i)
          masked[i] = static_cast<int>(scores[i]) * factors.rows[row_of(i)];
        mask_scores(masked, p, work, keys, first_query, tile * kBlockN);
        rescale = softmax.step(masked, weights);
      }
      ptx::fence_operand(weights);
      // The last tile multiplies its own keys again: after a branch, ptxas would wait for every wgmma.
      PipelineState<kStages> next = state;
      if (tile + 1 < tiles) next.advance();
      add_values(weights, rescale, scores, next);
      key_scale = next_scale;
    }
    restore(work, factors_of(key_scale));
    store_rows<T>(p, work, first_query, out);
  }

  // S = Q K^T
  __device__ __forceinline__ void issue_qk(Scores& scores, PipelineState<kStages> tile) {
    constexpr int kSides = kBlockN / kKeyRows;  // keys that share a row
    auto& sides = reinterpret_cast<uint32_t (&)[kSides][kKeyRows / 2]>(scores);
    const auto k = ptx::WgmmaDescriptor::at(shared.stages[tile.stage].k.address());
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kSides * D / 32; ++i) {
      const int step = i / kSides, side = i % kSides;
      ptx::wgmma<int8_t>(sides[side], queries[step], k + (side * D + 32 * step), step > 0);
    }
    ptx::wgmma_commit();
  }

  // O = rescale * O + P V, under the next tile's Q K^T. The columns of ones give the sums of the very weights
  // that were multiplied.
  __device__ __forceinline__ void add_values(Weights& weights, RowFactors rescale, Scores& scores,
                                             PipelineState<kStages> next) {
    float term[(D + Tiles::kOnesRows) / 2];
    const auto v = ptx::WgmmaDescriptor::at(shared.stages[state.stage].v.address());
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kBlockN / 32; ++step)
      ptx::wgmma<E4M3>(term, weights + 4 * step, v + 32 * step, step > 0);
    ptx::wgmma_commit();
    shared.pipeline.consumer_wait(next);
    ptx::wgmma_wait<0>();
    issue_qk(scores, next);
    ptx::fence_operand(term);
#pragma unroll
    for (int i = 0; i < D / 2; ++i) out[i] = fmaf(out[i], rescale.rows[row_of(i)], term[i]);
#pragma unroll
    for (int row = 0; row < 2; ++row)
      row_sums[row] = fmaf(row_sums[row], rescale.rows[row], term[D / 2 + 2 * row]);
    ptx::fence_operand(out);
    ptx::wgmma_wait<0>();
    shared.pipeline.consumer_release(state);
  }

  // Normalises the output, and gives it V's scales and mean.
  __device__ __forceinline__ void restore(const WorkTile& work, RowFactors factors) {
    nan_unless_finite({{inverse_or_zero(row_sums[0]), inverse_or_zero(row_sums[1])}}, factors).apply(out);
    const float* own = p.parts.statistics + kv_head_index(p, work) * kStatistics * D + thread_first_column();
#pragma unroll
    for (int i = 0; i < D / 2; ++i) {
      const float mean = row_sums[row_of(i)] == 0.0f ? 0.0f : own[kValueMean * D + column_of(i)];
      out[i] = fmaf(out[i], own[kValueScale * D + column_of(i)], mean);
    }
  }
};

template <class Block>
__global__ __launch_bounds__(Block::kThreads,
                             1) void int8_wgmma_attention(const __grid_constant__ Int8Params p,
                                                          const __grid_constant__ TileScheduler scheduler) {
  const Block block{p, scheduler, swizzled_shared<typename Block::Shared>()};
  const int warp =
      __shfl_sync(kFullWarp, threadIdx.x / kWarpSize, 0);  // tells the compiler that it is uniform
  block.initialize();
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();

  if (warp < 4) {
    ptx::setmaxnreg_dec<Block::kProducerRegisters>();
    if (threadIdx.x == 0) block.load_tiles();
  } else {
    ptx::setmaxnreg_inc<Block::kConsumerRegisters>();
    typename Block::Consumer(block, warp - 4).run();
  }
}

template <class T, class Tiles>
Status launch_int8_wgmma(const Int8Params& p, const DeviceFacts& device, Stream stream) {
  using Block = Int8WgmmaAttention<T, Tiles>;
  if (const Status status = prepare_tiles<T, Block::D, true>(p, stream); !status.ok()) return status;
  const TileScheduler scheduler(p, Block::kBlockM, device);
  const uint32_t blocks = std::min<uint32_t>(scheduler.tiles(), device.multiprocessors);
  return launch<int8_wgmma_attention<Block>>({dim3(blocks), dim3(Block::kThreads), Tiles::kSharedBytes},
                                             stream, p, scheduler);
}

}  // namespace ltx::attention
