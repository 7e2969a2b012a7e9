// Attention on sm_100. Scores, weights and output all lie in tensor memory, a query to a lane.
//
// A block takes two groups of 128 queries through the same keys, last key first. Each group has a warpgroup
// for its softmax. Two warps load, one issues q k^T, and one issues weights * v. A softmax frees its scores
// as soon as they are in registers, so the next ones are computed under its exponentials.
//
// The weights have columns of their own. Were they written over the scores, the next q k^T would have to stay
// behind their product, and the ISA orders only products into the same sums.
#pragma once

#include "attention/row_softmax.cuh"
#include "attention/scheduler.cuh"
#include "attention/tensor_maps.cuh"
#include "attention/tiles.h"
#include "device/swizzled_shared.cuh"
#include "device/swizzled_tile.cuh"
#include "device/tensor_memory.cuh"
#include "ptx/grid_dependency.cuh"

namespace ltx::attention {

template <class T, class Tiles>
struct Tcgen05Attention {
  static constexpr int D = Tiles::kHeadSize;
  static constexpr int kGroups = Tiles::kGroups, kGroupQueries = Tiles::kGroupQueries;
  static constexpr int kKeys = Tiles::kKeys, kStages = Tiles::kStages;
  static constexpr int kSoftmaxWarps = 4 * kGroups;
  static constexpr int kThreads = ptx::kWarpgroupSize * (kGroups + 1);
  static constexpr int kSoftmaxRegisters = 216, kOtherRegisters = 72;  // of 3 * 168
  static constexpr bool kBFloat16 = std::is_same_v<T, __nv_bfloat16>;

  using QueryTile = SwizzledTile<kGroupQueries, D>;
  using KeyTile = SwizzledTile<kKeys, D>;
  using OutputTile = SwizzledTile<kWarpSize, 64>;

  struct Shared {
    QueryTile q[kGroups];
    KeyTile k[kStages], v[kStages];
    OutputTile out[kSoftmaxWarps];
    alignas(16) float bias[kStages][kKeys];
    Pipeline<kStages> k_ring, v_ring, bias_ring;
    Pipeline<1> q_ring[kGroups], score_ring[kGroups], weight_ring[kGroups];
    TensorMemory<1> memory;
  };
  static_assert(offsetof(Shared, memory) + sizeof(Shared::memory) <= Tiles::kSharedBytes);
  static_assert(Tiles::output_column(kGroups) <= ptx::kTensorColumns);

  struct Job : Work {
    Keys keys;

    // The tiles of keys that any group sees.
    __device__ __forceinline__ Range tiles() const { return keys.tiles_seen_by<kKeys>(queries); }

    // Empty if the group has no queries.
    __device__ __forceinline__ Range tiles_of(int group) const {
      const int first = queries.begin + group * kGroupQueries;
      if (first >= queries.end) return {0, 0};
      return keys.tiles_seen_by<kKeys>({first, min(first + kGroupQueries, queries.end)});
    }
  };

  const Params& p;
  const TensorMaps& maps;
  const Scheduler& scheduler;
  Shared& shared;
  const uint32_t memory;

  __device__ __forceinline__ static void init_barriers(Shared& shared) {
    shared.k_ring.init(1, 1);
    shared.v_ring.init(1, 1);
    shared.bias_ring.init(kWarpSize, Tiles::kQueries);
    for (int group = 0; group < kGroups; ++group) {
      shared.q_ring[group].init(1, 1);
      shared.score_ring[group].init(1, kGroupQueries);
      shared.weight_ring[group].init(kGroupQueries, 1);
    }
    ptx::fence_for_async_readers();
  }

  __device__ __forceinline__ static bool holds(Range tiles, int tile) {
    return tile >= tiles.begin && tile < tiles.end;
  }

  template <class Body>
  __device__ __forceinline__ void for_each_job(Body body) const {
#pragma unroll 1
    for (uint32_t round = 0, tile; (tile = Scheduler::tile_in_round(round)) < scheduler.tiles(); ++round) {
      const Work work = scheduler.work(tile);
      body(Job{work, Keys(p, work.sample)});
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
    Cursor<1> q_at[kGroups];
    Cursor<kStages> at;
    for_each_job([&](const Job& job) {
      for_each_tile(job, [&](int tile) {
        load(shared.k[at.stage], shared.k_ring.acquire(at), maps.k, tile * kKeys, job.kv_head, job.sample);
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          if (tile != job.tiles_of(group).end - 1) continue;
          load(shared.q[group], shared.q_ring[group].acquire(q_at[group]), maps.q,
               job.queries.begin + group * kGroupQueries, job.head, job.sample);
          q_at[group].advance();
        }
        if (p.mask.data) load_bias(job, tile, at);
        at.advance();
      });
    });
    drain(shared.k_ring, at);  // its last release follows those of the queries
  }

  // One warp.
  __device__ __forceinline__ void load_values() const {
    Cursor<kStages> at;
    for_each_job([&](const Job& job) {
      for_each_tile(job, [&](int tile) {
        load(shared.v[at.stage], shared.v_ring.acquire(at), maps.v, tile * kKeys, job.kv_head, job.sample);
        at.advance();
      });
    });
    drain(shared.v_ring, at);
  }

  // One thread: scores = q k^T.
  __device__ __forceinline__ void issue_scores() const {
    constexpr ptx::ProductShape kShape{kGroupQueries, kKeys, kBFloat16};
    Cursor<1> q_at[kGroups], score_at[kGroups];
    Cursor<kStages> at;
    for_each_job([&](const Job& job) {
      const Range seen[kGroups] = {job.tiles_of(0), job.tiles_of(1)};
      for_each_tile(job, [&](int tile) {
        const auto k = ptx::SharedMatrix::at(shared.k[at.stage].address());
        shared.k_ring.wait_until_full(at);
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          if (!holds(seen[group], tile)) continue;
          const auto q = ptx::SharedMatrix::at(shared.q[group].address());
          if (tile == seen[group].end - 1) shared.q_ring[group].wait_until_full(q_at[group]);
          if constexpr (Tiles::kSharesScores) shared.score_ring[1 - group].acquire(score_at[1 - group]);
          const uint32_t full = shared.score_ring[group].acquire(score_at[group]);
          ptx::fence_after_sync();
#pragma unroll
          for (int step = 0; step < D / 16; ++step) {
            ptx::multiply<1>(memory + Tiles::score_column(group), q + QueryTile::step_bytes(step),
                             k + KeyTile::step_bytes(step), kShape, step > 0);
          }
          ptx::arrive_after_products<1>(full);
          score_at[group].advance();
          if (tile > seen[group].begin) continue;
          release_after_products<1>(shared.q_ring[group], q_at[group]);
          q_at[group].advance();
        }
        release_after_products<1>(shared.k_ring, at);
        at.advance();
      });
    });
  }

  // One warp: output += weights v.
  __device__ __forceinline__ void issue_values() const {
    constexpr ptx::ProductShape kShape{kGroupQueries, D, kBFloat16, true};
    Cursor<1> weight_at[kGroups];
    Cursor<kStages> at;
    for_each_job([&](const Job& job) {
      const Range seen[kGroups] = {job.tiles_of(0), job.tiles_of(1)};
      for_each_tile(job, [&](int tile) {
        const auto v = ptx::SharedMatrix::at(shared.v[at.stage].address(), KeyTile::kSlabBytes);
        shared.v_ring.wait_until_full(at);
        if (p.kv_lengths) clear_rows(shared.v[at.stage], job.keys.length - tile * kKeys);
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          if (!holds(seen[group], tile)) continue;
          shared.weight_ring[group].wait_until_full(weight_at[group]);
          ptx::fence_after_sync();
          if (ptx::elect_one()) {
#pragma unroll
            for (int step = 0; step < kKeys / 16; ++step) {
              ptx::multiply<1>(
                  memory + Tiles::output_column(group), memory + Tiles::weight_column(group) + 8 * step,
                  v + 16 * step * ptx::kSwizzleBytes, kShape, step > 0 || tile < seen[group].end - 1);
            }
            release_after_products<1>(shared.weight_ring[group], weight_at[group]);
          }
          weight_at[group].advance();
        }
        if (ptx::elect_one()) release_after_products<1>(shared.v_ring, at);
        at.advance();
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

  __device__ __forceinline__ void load_bias(const Job& job, int tile, Cursor<kStages> at) const {
    const MaskRow row(p.mask, job.sample, job.head, 0);
    const int lane = threadIdx.x % kWarpSize;
    float values[kKeys / kWarpSize];
#pragma unroll
    for (int i = 0; i < kKeys / kWarpSize; ++i)
      values[i] = row.bias(p.mask, min(tile * kKeys + i * kWarpSize + lane, p.keys - 1));
    const uint32_t full = shared.bias_ring.acquire(at);
#pragma unroll
    for (int i = 0; i < kKeys / kWarpSize; ++i) shared.bias[at.stage][i * kWarpSize + lane] = values[i];
    ptx::arrive(full);
  }

  // A cache may hold NaN past its length, and a weight of zero does not cancel that.
  __device__ __forceinline__ static void clear_rows(KeyTile& values, int first_row) {
    if (first_row >= kKeys) return;
#pragma unroll 1
    for (int chunk = 8 * first_row + threadIdx.x % kWarpSize; chunk < 8 * kKeys; chunk += kWarpSize) {
#pragma unroll
      for (auto& slab : values.chunks) slab[chunk / 8][chunk % 8] = {};
    }
    ptx::fence_for_async_readers();
    __syncwarp();
  }
};

// A warpgroup, with a thread for each query of its group.
template <class T, class Tiles>
class Tcgen05Attention<T, Tiles>::Group : Tcgen05Attention {
 public:
  __device__ __forceinline__ Group(const Tcgen05Attention& block, int warp)
      : Tcgen05Attention(block), warp(warp), group(warp / 4), lanes(memory + own_lanes()) {}

  __device__ __forceinline__ void run() {
    for_each_job([&](const Job& job) { attend(job); });
    ptx::wait_for_store_sources();
  }

 private:
  static constexpr int kPiece = ptx::kRowPiece;

  const int warp, group;
  const uint32_t lanes;
  const int lane = threadIdx.x % kWarpSize;
  Cursor<1> at;  // of the scores and the weights
  Cursor<kStages> bias_at;

  __device__ __forceinline__ void attend(const Job& job) {
    const Range seen = job.tiles_of(group);
    const int first_query = job.queries.begin + warp * kWarpSize;
    const float scale = p.scale * kLog2E;
    RowSoftmax<T> softmax;

    for_each_tile(job, [&](int tile) {
      if (!holds(seen, tile)) return with_bias([](const float*) {});
      float scores[kKeys];
      take_scores(scores);
      with_bias([&](const float* bias) {
#pragma unroll
        for (int i = 0; i < kKeys; ++i) scores[i] = fmaf(scores[i], scale, bias[i]);
      });
      if (!job.keys.all_see_all({first_query, first_query + kWarpSize}, {tile * kKeys, (tile + 1) * kKeys}))
        hide_unseen(scores, tile * kKeys, job.keys.seen_by(first_query + lane));

      uint32_t weights[kKeys / 2];
      const float shrink = softmax.step(scores, {p, p.mask.data != nullptr}, weights);
      const uint32_t full = wait_for_output();
      if (tile < seen.end - 1 && __any_sync(kFullWarp, shrink != 1.0f)) rescale_output(shrink);
      give_weights(weights, full);
    });
    if (seen.begin == seen.end) return;

    if (const int query = first_query + lane; query < p.queries)
      write_lse(p, job.sample, job.head, query, {p, p.mask.data != nullptr}, softmax.reference,
                softmax.total);
    wait_for_output();
    store_output(job, first_query, inverse_or_zero(softmax.total));
  }

  __device__ __forceinline__ void take_scores(float (&scores)[kKeys]) const {
    shared.score_ring[group].wait_until_full(at);
    ptx::fence_after_sync();
#pragma unroll
    for (int i = 0; i < kKeys; i += kPiece) ptx::load_row(scores + i, lanes + Tiles::score_column(group) + i);
    ptx::wait_for_tensor_loads();
    ptx::fence_before_sync();
    shared.score_ring[group].release(at, true);
  }

  // Both groups pass through the bias of every tile, whether they see the tile or not.
  template <class Body>
  __device__ __forceinline__ void with_bias(Body body) {
    if (!p.mask.data) return;
    shared.bias_ring.wait_until_full(bias_at);
    body(shared.bias[bias_at.stage]);
    shared.bias_ring.release(bias_at, true);
    bias_at.advance();
  }

  // Until the last weights are in the output. No product then touches either before give_weights().
  __device__ __forceinline__ uint32_t wait_for_output() const {
    const uint32_t full = shared.weight_ring[group].acquire(at);
    ptx::fence_after_sync();
    return full;
  }

  __device__ __forceinline__ Floats<kPiece> load_output(int column) const {
    Floats<kPiece> piece;
    ptx::load_row(piece.values, lanes + Tiles::output_column(group) + column);
    ptx::wait_for_tensor_loads();
    return piece;
  }

  __device__ __forceinline__ void rescale_output(float factor) const {
#pragma unroll 1
    for (int column = 0; column < D; column += kPiece)
      ptx::store_row(lanes + Tiles::output_column(group) + column, (load_output(column) * factor).values);
  }

  __device__ __forceinline__ void give_weights(const uint32_t (&weights)[kKeys / 2], uint32_t full) {
#pragma unroll
    for (int i = 0; i < kKeys / 2; i += kPiece)
      ptx::store_row(lanes + Tiles::weight_column(group) + i, weights + i);
    ptx::wait_for_tensor_stores();
    ptx::fence_before_sync();
    ptx::arrive(full);
    at.advance();
  }

  // Each warp stores its own rows, 64 columns at a time.
  __device__ __forceinline__ void store_output(const Job& job, int first_query, float factor) const {
    OutputTile& tile = shared.out[warp];
#pragma unroll 1
    for (int column = 0; column < D; column += 64) {
      const Packed<T, kPiece> pieces[2] = {pack<T>(load_output(column) * factor),
                                           pack<T>(load_output(column + kPiece) * factor)};
      ptx::wait_for_store_sources();
      __syncwarp();
#pragma unroll
      for (int chunk = 0; chunk < 8; ++chunk) {
        const uint32_t* words = pieces[chunk / 4].words + chunk % 4 * 4;
        tile.chunks[0][lane][chunk ^ lane % 8] = {words[0], words[1], words[2], words[3]};
      }
      ptx::fence_for_async_readers();
      __syncwarp();
      if (ptx::elect_one()) {
        ptx::store_box(maps.out, {column, first_query, job.head, job.sample}, tile.address());
        ptx::commit_stores();
      }
    }
  }
};

template <class Block>
__global__ __launch_bounds__(Block::kThreads,
                             1) void tcgen05_attention(const __grid_constant__ Params p,
                                                       const __grid_constant__ TensorMaps maps,
                                                       const __grid_constant__ Scheduler scheduler) {
  auto& shared = swizzled_shared<typename Block::Shared>();
  // The shuffle tells the compiler that it is uniform.
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / kWarpSize, 0);

  if (threadIdx.x == 0) {
    for (const CUtensorMap* map : {&maps.k, &maps.q, &maps.v, &maps.out}) ptx::prefetch_map(*map);
    Block::init_barriers(shared);
  }
  const Block block{p, maps, scheduler, shared, shared.memory.allocate()};
  ptx::release_next_grid();
  ptx::wait_for_prior_grid();

  if (warp < Block::kSoftmaxWarps) {
    ptx::grow_registers<Block::kSoftmaxRegisters>();
    typename Block::Group(block, warp).run();
  } else {
    ptx::shrink_registers<Block::kOtherRegisters>();
    switch (warp - Block::kSoftmaxWarps) {
      case 0: block.load_queries_and_keys(); break;
      case 1: block.load_values(); break;
      case 2: block.issue_values(); break;
      default:
        if (ptx::elect_one()) block.issue_scores();
    }
  }
  shared.memory.free();
}

template <class T, class Tiles>
Status launch_tcgen05(const Params& p, const DeviceFacts& device, Stream stream) {
  using Block = Tcgen05Attention<T, Tiles>;
  TensorMaps maps;
  const Status status = make_maps(&maps, p, {Tiles::kGroupQueries, Tiles::kKeys, kWarpSize});
  if (!status.ok()) return status;

  const Scheduler scheduler(p, Tiles::kQueries, device);
  const uint32_t blocks = std::min<uint32_t>(scheduler.tiles(), device.multiprocessors);
  const LaunchShape shape{dim3(blocks), dim3(Block::kThreads), Tiles::kSharedBytes};
  return launch<tcgen05_attention<Block>>(shape, stream, p, maps, scheduler);
}

}  // namespace ltx::attention
