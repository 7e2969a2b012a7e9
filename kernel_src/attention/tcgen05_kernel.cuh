// Attention on sm_100. S, P and O all lie in tensor memory, a query to a lane.
//
// A block takes two groups of 128 queries through the same keys, last key first. Each group has a warpgroup
// for its softmax. Two warps load, one issues Q K^T, and one issues P V. A softmax frees its scores
// as soon as they are in registers, so the next ones are computed under its exponentials.
//
// P has columns of its own. Were it written over S, the next Q K^T would have to stay behind P V, and the ISA
// orders only MMAs into the same accumulator.
#pragma once

#include "attention/row_softmax.cuh"
#include "attention/tensor_maps.cuh"
#include "attention/tile_scheduler.cuh"
#include "attention/tiles.h"
#include "device/swizzled_shared.cuh"
#include "device/swizzled_tile.cuh"
#include "device/tensor_memory.cuh"
#include "ptx/pdl.cuh"

namespace ltx::attention {

template <class T, class Tiles>
struct Tcgen05Attention {
  static constexpr int D = Tiles::kHeadDim;
  static constexpr int kGroups = Tiles::kGroups, kGroupM = Tiles::kGroupM;
  static constexpr int kBlockN = Tiles::kBlockN, kStages = Tiles::kStages;
  static constexpr int kSoftmaxWarps = 4 * kGroups;
  static constexpr int kThreads = ptx::kWarpgroupSize * (kGroups + 1);
  static constexpr int kSoftmaxRegisters = 224, kOtherRegisters = 56;  // of 3 * 168
  static constexpr bool kBFloat16 = std::is_same_v<T, __nv_bfloat16>;

  using QueryTile = SwizzledTile<kGroupM, D>;
  using KeyTile = SwizzledTile<kBlockN, D>;
  using OutputTile = SwizzledTile<kWarpSize, 64>;

  struct Shared {
    QueryTile q[kGroups];
    KeyTile k[kStages], v[kStages];
    OutputTile out[kSoftmaxWarps];
    alignas(16) float bias[kStages][kBlockN];
    Pipeline<kStages> k_pipeline, v_pipeline, bias_pipeline;
    Pipeline<1> q_pipeline[kGroups], s_pipeline[kGroups], p_pipeline[kGroups];
    TensorMemory<1> tmem;
  };
  static_assert(offsetof(Shared, tmem) + sizeof(Shared::tmem) <= Tiles::kSharedBytes);
  static_assert(Tiles::o_column(kGroups) <= ptx::kTmemColumns);

  struct Job : WorkTile {
    SeqlenInfo keys;

    // The tiles of keys that any group sees.
    __device__ __forceinline__ Range tiles() const { return keys.n_block_range<kBlockN>(queries); }

    // Empty if the group has no queries.
    __device__ __forceinline__ Range tiles_of(int group) const {
      const int first = queries.begin + group * kGroupM;
      if (first >= queries.end) return {0, 0};
      return keys.n_block_range<kBlockN>({first, min(first + kGroupM, queries.end)});
    }
  };

  const Params& p;
  const TensorMaps& maps;
  const TileScheduler& scheduler;
  Shared& shared;
  const uint32_t tmem;

  __device__ __forceinline__ static void init_barriers(Shared& shared) {
    shared.k_pipeline.init(1, 1);
    shared.v_pipeline.init(1, 1);
    shared.bias_pipeline.init(kWarpSize, Tiles::kBlockM);
    for (int group = 0; group < kGroups; ++group) {
      shared.q_pipeline[group].init(1, 1);
      shared.s_pipeline[group].init(1, kGroupM);
      shared.p_pipeline[group].init(kGroupM, 1);
    }
    ptx::fence_proxy_async();
  }

  __device__ __forceinline__ static bool holds(Range tiles, int tile) {
    return tile >= tiles.begin && tile < tiles.end;
  }

  template <class Body>
  __device__ __forceinline__ void for_each_job(Body body) const {
#pragma unroll 1
    for (uint32_t wave = 0, tile; (tile = TileScheduler::tile_in_wave(wave)) < scheduler.tiles(); ++wave) {
      const WorkTile work = scheduler.work(tile);
      body(Job{work, SeqlenInfo(p, work.sample)});
    }
  }

  template <class Body>
  __device__ __forceinline__ static void for_each_tile(const Job& job, Body body) {
    const Range tiles = job.tiles();
#pragma unroll 1
    for (int tile = tiles.end - 1; tile >= tiles.begin; --tile) body(tile);
  }

  // One warp. It also turns any kind of key mask into floats.
  __device__ __forceinline__ void load_queries_and_keys() const {
    PipelineState<1> q_state[kGroups];
    PipelineState<kStages> state;
    for_each_job([&](const Job& job) {
      for_each_tile(job, [&](int tile) {
        load(shared.k[state.stage], shared.k_pipeline.producer_acquire(state), maps.k, tile * kBlockN,
             job.kv_head, job.sample);
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          if (tile != job.tiles_of(group).end - 1) continue;
          load(shared.q[group], shared.q_pipeline[group].producer_acquire(q_state[group]), maps.q,
               job.queries.begin + group * kGroupM, job.head, job.sample);
          q_state[group].advance();
        }
        if (p.mask.data) load_bias(job, tile, state);
        state.advance();
      });
    });
    producer_tail(shared.k_pipeline, state);  // its last release follows those of the queries
  }

  // One warp.
  __device__ __forceinline__ void load_values() const {
    PipelineState<kStages> state;
    for_each_job([&](const Job& job) {
      for_each_tile(job, [&](int tile) {
        load(shared.v[state.stage], shared.v_pipeline.producer_acquire(state), maps.v, tile * kBlockN,
             job.kv_head, job.sample);
        state.advance();
      });
    });
    producer_tail(shared.v_pipeline, state);
  }

  // One thread: S = Q K^T.
  __device__ __forceinline__ void issue_qk() const {
    constexpr ptx::InstrDescriptor kShape{kGroupM, kBlockN, kBFloat16};
    PipelineState<1> q_state[kGroups], s_state[kGroups];
    PipelineState<kStages> state;
    for_each_job([&](const Job& job) {
      const Range seen[kGroups] = {job.tiles_of(0), job.tiles_of(1)};
      for_each_tile(job, [&](int tile) {
        const auto k = ptx::SmemDescriptor::at(shared.k[state.stage].address());
        shared.k_pipeline.consumer_wait(state);
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          if (!holds(seen[group], tile)) continue;
          const auto q = ptx::SmemDescriptor::at(shared.q[group].address());
          if (tile == seen[group].end - 1) shared.q_pipeline[group].consumer_wait(q_state[group]);
          if constexpr (Tiles::kSharesScores)
            shared.s_pipeline[1 - group].producer_acquire(s_state[1 - group]);
          const uint32_t full = shared.s_pipeline[group].producer_acquire(s_state[group]);
          ptx::tcgen05_fence_after_sync();
#pragma unroll
          for (int step = 0; step < D / 16; ++step) {
            ptx::tcgen05_mma<1>(tmem + Tiles::s_column(group), q + QueryTile::step_bytes(step),
                                k + KeyTile::step_bytes(step), kShape, step > 0);
          }
          ptx::tcgen05_commit<1>(full);
          s_state[group].advance();
          if (tile > seen[group].begin) continue;
          release_after_mma<1>(shared.q_pipeline[group], q_state[group]);
          q_state[group].advance();
        }
        release_after_mma<1>(shared.k_pipeline, state);
        state.advance();
      });
    });
  }

  // One warp: O += P V.
  __device__ __forceinline__ void issue_pv() const {
    constexpr ptx::InstrDescriptor kShape{kGroupM, D, kBFloat16, true};
    PipelineState<1> p_state[kGroups];
    PipelineState<kStages> state;
    for_each_job([&](const Job& job) {
      const Range seen[kGroups] = {job.tiles_of(0), job.tiles_of(1)};
      for_each_tile(job, [&](int tile) {
        const auto v = ptx::SmemDescriptor::at(shared.v[state.stage].address(), KeyTile::kSlabBytes);
        shared.v_pipeline.consumer_wait(state);
        if (p.kv_lengths) clear_rows(shared.v[state.stage], job.keys.length - tile * kBlockN);
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          if (!holds(seen[group], tile)) continue;
          shared.p_pipeline[group].consumer_wait(p_state[group]);
          ptx::tcgen05_fence_after_sync();
          if (ptx::elect_one()) {
#pragma unroll
            for (int step = 0; step < kBlockN / 16; ++step) {
              ptx::tcgen05_mma<1>(tmem + Tiles::o_column(group), tmem + Tiles::p_column(group) + 8 * step,
                                  v + 16 * step * ptx::kSwizzleBytes, kShape,
                                  step > 0 || tile < seen[group].end - 1);
            }
            release_after_mma<1>(shared.p_pipeline[group], p_state[group]);
          }
          p_state[group].advance();
        }
        if (ptx::elect_one()) release_after_mma<1>(shared.v_pipeline, state);
        state.advance();
      });
    });
  }

  class Group;

 private:
  template <class Tile>
  __device__ __forceinline__ static void load(Tile& to, uint32_t full, const CUtensorMap& map, int token,
                                              int head, int sample) {
    if (ptx::elect_one()) to.load(map, token, head, sample, full);
  }

  __device__ __forceinline__ void load_bias(const Job& job, int tile, PipelineState<kStages> state) const {
    const MaskRow row(p.mask, job.sample, job.head, 0);
    const int lane = threadIdx.x % kWarpSize;
    float values[kBlockN / kWarpSize];
#pragma unroll
    for (int i = 0; i < kBlockN / kWarpSize; ++i)
      values[i] = row.bias(p.mask, min(tile * kBlockN + i * kWarpSize + lane, p.seqlen_k - 1));
    const uint32_t full = shared.bias_pipeline.producer_acquire(state);
#pragma unroll
    for (int i = 0; i < kBlockN / kWarpSize; ++i) shared.bias[state.stage][i * kWarpSize + lane] = values[i];
    ptx::mbarrier_arrive(full);
  }

  // A KV cache may hold NaN past its length, and a P of zero does not cancel that.
  __device__ __forceinline__ static void clear_rows(KeyTile& values, int first_row) {
    if (first_row >= kBlockN) return;
#pragma unroll 1
    for (int chunk = 8 * first_row + threadIdx.x % kWarpSize; chunk < 8 * kBlockN; chunk += kWarpSize) {
#pragma unroll
      for (auto& slab : values.chunks) slab[chunk / 8][chunk % 8] = {};
    }
    ptx::fence_proxy_async();
    __syncwarp();
  }
};

// A warpgroup, with a thread for each query of its group.
template <class T, class Tiles>
class Tcgen05Attention<T, Tiles>::Group : Tcgen05Attention {
 public:
  __device__ __forceinline__ Group(const Tcgen05Attention& block, int warp)
      : Tcgen05Attention(block), warp(warp), group(warp / 4), lanes(tmem + warp_tmem_offset()) {}

  __device__ __forceinline__ void run() {
    for_each_job([&](const Job& job) { attend(job); });
    ptx::tma_store_wait();
  }

 private:
  static constexpr int kPiece = ptx::kRowPiece;

  const int warp, group;
  const uint32_t lanes;
  const int lane = threadIdx.x % kWarpSize;
  PipelineState<1> state;  // of S and P
  PipelineState<kStages> bias_state;

  __device__ __forceinline__ void attend(const Job& job) {
    const Range seen = job.tiles_of(group);
    const int first_query = job.queries.begin + warp * kWarpSize;
    const float scale = p.scale.usual;
    RowSoftmax<T> softmax;

    for_each_tile(job, [&](int tile) {
      if (!holds(seen, tile)) return with_bias([](const float*) {});
      float scores[kBlockN];
      take_scores(scores);
      with_bias([&](const float* bias) {
#pragma unroll
        for (int i = 0; i < kBlockN; ++i) scores[i] = fmaf(scores[i], scale, bias[i]);
      });
      if (!job.keys.is_unmasked({first_query, first_query + kWarpSize},
                                {tile * kBlockN, (tile + 1) * kBlockN}))
        mask_outside(scores, tile * kBlockN, job.keys.key_range(first_query + lane));

      uint32_t probs[kBlockN / 2];
      const float rescale = softmax.step(scores, {p, p.mask.data != nullptr}, probs);
      const uint32_t full = wait_for_output();
      if (tile < seen.end - 1 && __any_sync(kFullWarp, rescale != 1.0f)) rescale_output(rescale);
      store_probs(probs, full);
    });
    if (seen.begin == seen.end) return;

    if (const int query = first_query + lane; query < p.seqlen_q)
      write_lse(p, job.sample, job.head, query, {p, p.mask.data != nullptr}, softmax.row_max,
                softmax.row_sum);
    wait_for_output();
    store_output(job, first_query, inverse_or_zero(softmax.row_sum));
  }

  __device__ __forceinline__ void take_scores(float (&scores)[kBlockN]) const {
    shared.s_pipeline[group].consumer_wait(state);
    ptx::tcgen05_fence_after_sync();
#pragma unroll
    for (int i = 0; i < kBlockN; i += kPiece)
      ptx::tmem_load_row(scores + i, lanes + Tiles::s_column(group) + i);
    ptx::tmem_wait_load();
    ptx::tcgen05_fence_before_sync();
    shared.s_pipeline[group].consumer_release(state, true);
  }

  // Both groups pass through the bias of every tile, whether they see the tile or not.
  template <class Body>
  __device__ __forceinline__ void with_bias(Body body) {
    if (!p.mask.data) return;
    shared.bias_pipeline.consumer_wait(bias_state);
    body(shared.bias[bias_state.stage]);
    shared.bias_pipeline.consumer_release(bias_state, true);
    bias_state.advance();
  }

  // Until the last P V is done. No MMA then touches P or O before store_probs().
  __device__ __forceinline__ uint32_t wait_for_output() const {
    const uint32_t full = shared.p_pipeline[group].producer_acquire(state);
    ptx::tcgen05_fence_after_sync();
    return full;
  }

  __device__ __forceinline__ Floats<kPiece> load_output(int column) const {
    Floats<kPiece> piece;
    ptx::tmem_load_row(piece.values, lanes + Tiles::o_column(group) + column);
    ptx::tmem_wait_load();
    return piece;
  }

  __device__ __forceinline__ void rescale_output(float factor) const {
#pragma unroll 1
    for (int column = 0; column < D; column += kPiece)
      ptx::tmem_store_row(lanes + Tiles::o_column(group) + column, (load_output(column) * factor).values);
  }

  __device__ __forceinline__ void store_probs(const uint32_t (&probs)[kBlockN / 2], uint32_t full) {
#pragma unroll
    for (int i = 0; i < kBlockN / 2; i += kPiece)
      ptx::tmem_store_row(lanes + Tiles::p_column(group) + i, probs + i);
    ptx::tmem_wait_store();
    ptx::tcgen05_fence_before_sync();
    ptx::mbarrier_arrive(full);
    state.advance();
  }

  // Each warp stores its own rows, 64 columns at a time.
  __device__ __forceinline__ void store_output(const Job& job, int first_query, float factor) const {
    OutputTile& tile = shared.out[warp];
#pragma unroll 1
    for (int column = 0; column < D; column += 64) {
      const Packed<T, kPiece> pieces[2] = {pack<T>(load_output(column) * factor),
                                           pack<T>(load_output(column + kPiece) * factor)};
      ptx::tma_store_wait();
      __syncwarp();
#pragma unroll
      for (int chunk = 0; chunk < 8; ++chunk) {
        const uint32_t* words = pieces[chunk / 4].words + chunk % 4 * 4;
        tile.chunks[0][lane][chunk ^ lane % 8] = {words[0], words[1], words[2], words[3]};
      }
      ptx::fence_proxy_async();
      __syncwarp();
      if (ptx::elect_one()) {
        ptx::tma_store(maps.out, {column, first_query, job.head, job.sample}, tile.address());
        ptx::tma_store_commit();
      }
    }
  }
};

template <class Block>
__global__ __launch_bounds__(Block::kThreads,
                             1) void tcgen05_attention(const __grid_constant__ Params p,
                                                       const __grid_constant__ TensorMaps maps,
                                                       const __grid_constant__ TileScheduler scheduler) {
  auto& shared = swizzled_shared<typename Block::Shared>();
  // The shuffle tells the compiler that it is uniform.
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / kWarpSize, 0);

  if (threadIdx.x == 0) {
    for (const CUtensorMap* map : {&maps.k, &maps.q, &maps.v, &maps.out}) ptx::prefetch_tensor_map(*map);
    Block::init_barriers(shared);
  }
  const Block block{p, maps, scheduler, shared, shared.tmem.allocate()};
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();

  if (warp < Block::kSoftmaxWarps) {
    ptx::setmaxnreg_inc<Block::kSoftmaxRegisters>();
    typename Block::Group(block, warp).run();
  } else {
    ptx::setmaxnreg_dec<Block::kOtherRegisters>();
    switch (warp - Block::kSoftmaxWarps) {
      case 0: block.load_queries_and_keys(); break;
      case 1: block.load_values(); break;
      case 2: block.issue_pv(); break;
      default:
        if (ptx::elect_one()) block.issue_qk();
    }
  }
  shared.tmem.free();
}

template <class T, class Tiles>
Status launch_tcgen05(const Params& p, const DeviceFacts& device, Stream stream) {
  using Block = Tcgen05Attention<T, Tiles>;
  TensorMaps maps;
  const Status status = make_maps(&maps, p, {Tiles::kGroupM, Tiles::kBlockN, kWarpSize});
  if (!status.ok()) return status;

  const TileScheduler scheduler(p, Tiles::kBlockM, device);
  const uint32_t blocks = std::min<uint32_t>(scheduler.tiles(), device.multiprocessors);
  const LaunchShape shape{dim3(blocks), dim3(Block::kThreads), Tiles::kSharedBytes};
  return launch<tcgen05_attention<Block>>(shape, stream, p, maps, scheduler);
}

}  // namespace ltx::attention
