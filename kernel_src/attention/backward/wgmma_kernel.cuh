// Attention's backward pass in two launches of one kernel. A block keeps 64 tokens of one side, its rows, and
// streams the other side's past them as columns:
//
//   rows      scores    dP        accumulates
//   queries   Q K^T     dO V^T    dQ += dS K
//   keys      K Q^T     V dO^T    dK += dS^T Q,  dV += P^T dO
//
// That computes P twice, but no gradient is added up in memory. Few keys would leave most SMs idle, so a
// cluster splits the queries between its blocks, and adds their fp32 sums in a fixed order.
#pragma once

#include <algorithm>

#include "attention/backward/api.h"
#include "attention/mask.cuh"
#include "device/pipeline.cuh"
#include "device/split_sum.cuh"
#include "device/swizzled_shared.cuh"
#include "device/swizzled_tile.cuh"
#include "host/tensor_map.cuh"
#include "ptx/cluster.cuh"
#include "ptx/pdl.cuh"

namespace ltx::attention {

constexpr int kBackwardTokens = 64, kMaxQuerySplits = 8;

struct BackwardMaps {
  CUtensorMap queries[2], keys[2], grad_q;  // of q and dO; of k and v
};

// A block is one warpgroup. It pipelines only its loads: the SM's other blocks fill its waits.
template <class T, int D, bool kRowsAreKeys>
struct AttentionBackward {
  static constexpr int kTokens = kBackwardTokens, kThreads = ptx::kWarpgroupSize;
  static constexpr int kStages = D == 64 && kRowsAreKeys ? 3 : 2;
  static constexpr int kBlocks = D > 64 ? 2 : kRowsAreKeys ? 3 : 4;  // on an SM
  static constexpr int kResults = kRowsAreKeys ? 2 : 1, kResultFragments = D / 8;

  using Tile = SwizzledTile<kTokens, D>;

  // What a token brings to its scores' exponents in base 2, and takes from its dP.
  struct Terms {
    float offset, delta;
  };

  struct Operands {
    Tile rows[2], columns[kStages][2];
  };

  struct Shared {
    union {
      Operands operands;
      SplitInbox<kResults * kResultFragments, kThreads, kMaxQuerySplits> inbox;
    };
    alignas(16) Terms column_terms[2][kTokens];
    uint64_t rows_full, columns_full[kStages], inbox_full;
  };

  const BackwardParams& p;
  const BackwardMaps& maps;
  const uint32_t splits;
  Shared& shared;
  const int row_count = kRowsAreKeys ? p.seqlen_k : p.seqlen_q;
  const int column_tiles = ceil_div(kRowsAreKeys ? p.seqlen_q : p.seqlen_k, kTokens);
  // Heads are neighbours in memory, and so in the grid.
  const uint32_t split = blockIdx.x % splits, unit = blockIdx.x / splits,
                 row_tiles = ceil_div(row_count, kTokens);
  const int head = unit % p.heads, sample = unit / p.heads / row_tiles;
  const int first_row = unit / p.heads % row_tiles * kTokens;
  const int first_tile = column_tiles * split / splits, end_tile = column_tiles * (split + 1) / splits;
  const int warp_row = threadIdx.x / kWarpSize * 16, own_row = warp_row + thread_first_row();

  // One thread.
  __device__ __forceinline__ void init_barriers() const {
    ptx::mbarrier_init(ptx::shared_address(&shared.rows_full), 2);
    for (uint64_t& each : shared.columns_full) ptx::mbarrier_init(ptx::shared_address(&each), 2);
    ptx::mbarrier_init(ptx::shared_address(&shared.inbox_full), 1);
    ptx::fence_barrier_init();
  }

  __device__ __forceinline__ void run() const {
    if (threadIdx.x == 0) {
      load(shared.operands.rows, kRowsAreKeys ? maps.keys : maps.queries, first_row, shared.rows_full);
      for (int stage = 0; stage < kStages; ++stage) load_columns(stage, first_tile + stage);
    }
    if (threadIdx.x < kTokens) shared.column_terms[first_tile % 2][threadIdx.x] = column_terms(first_tile);
    Terms rows[2];
    row_terms(rows);
    __syncthreads();

    float acc[kResults][D / 2] = {};
    PipelineState<kStages> state;
#pragma unroll 1
    for (int tile = first_tile; tile < end_tile; ++tile, state.advance()) {
      const Terms next = threadIdx.x < kTokens ? column_terms(tile + 1) : Terms{};
      ptx::mbarrier_wait(ptx::shared_address(&shared.columns_full[state.stage]), state.phase);
      step(acc, shared.operands.columns[state.stage], rows, shared.column_terms[tile % 2]);
      if (threadIdx.x < kTokens) shared.column_terms[1 - tile % 2][threadIdx.x] = next;
      __syncthreads();
      if (threadIdx.x == 0) load_columns(state.stage, tile + kStages);
    }

#pragma unroll
    for (float& each : acc[0]) each *= p.scale.usual / kLog2E;
    if constexpr (kRowsAreKeys) {
      store_keys(acc);
    } else {
      store_queries(acc[0]);
    }
  }

 private:
  __device__ __forceinline__ void load(Tile (&to)[2], const CUtensorMap (&from)[2], int token,
                                       uint64_t& full) const {
    for (int i = 0; i < 2; ++i) to[i].load(from[i], token, head, sample, ptx::shared_address(&full));
  }

  __device__ __forceinline__ void load_columns(int stage, int tile) const {
    if (tile >= end_tile) return;
    load(shared.operands.columns[stage], kRowsAreKeys ? maps.queries : maps.keys, tile * kTokens,
         shared.columns_full[stage]);
  }

  __device__ __forceinline__ int64_t statistic_of(int query) const {
    return (int64_t{sample} * p.heads + head) * p.seqlen_q + query;
  }

  __device__ __forceinline__ int64_t element_of(int token) const {
    return ((int64_t{sample} * row_count + token) * p.heads + head) * D;
  }

  // A query that sees no key has no weights.
  __device__ __forceinline__ float query_offset(int query) const {
    const float lse = query < p.seqlen_q ? p.lse[statistic_of(query)] : -INFINITY;
    return lse == -INFINITY ? lse : -kLog2E * lse;
  }

  // A key past the end needs no hiding: it is zeros, which add nothing to dQ.
  __device__ __forceinline__ float key_offset(int key) const {
    return p.mask.data ? MaskRow(p.mask, sample, head, 0).bias(p.mask, min(key, p.seqlen_k - 1)) : 0.0f;
  }

  __device__ __forceinline__ Terms column_terms(int tile) const {
    const int token = tile * kTokens + threadIdx.x;
    if (!kRowsAreKeys) return {key_offset(token), 0.0f};
    return {query_offset(token), token < p.seqlen_q ? p.deltas[statistic_of(token)] : 0.0f};
  }

  // Of the thread's two rows, and waits for their tiles. A query's delta is `dO . O`, which the keys need
  // too.
  __device__ __forceinline__ void row_terms(Terms (&terms)[2]) const {
    constexpr int kVectors = kRowsAreKeys ? 1 : D / 32;  // of a row, for each of its four threads
    Packed<T, 8> outputs[2][kVectors];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = first_row + own_row + 8 * i;
      terms[i] = {kRowsAreKeys ? key_offset(token) : query_offset(token), 0.0f};
      const T* out = static_cast<const T*>(p.out) + element_of(min(token, row_count - 1));
#pragma unroll
      for (int v = 0; v < kVectors && !kRowsAreKeys; ++v)
        outputs[i][v] = ltx::load<T, 8>(out + 8 * (4 * v + threadIdx.x % 4));
    }
    ptx::mbarrier_wait(ptx::shared_address(&shared.rows_full), 0);
    if constexpr (!kRowsAreKeys) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int row = own_row + 8 * i;
#pragma unroll
        for (int v = 0; v < kVectors; ++v) {
          const auto grad = ltx::load<T, 8>(&shared.operands.rows[1].at(row, 4 * v + threadIdx.x % 4));
          terms[i].delta += sum(grad.floats() * outputs[i][v].floats());
        }
        terms[i].delta = warp_sum(terms[i].delta, 4);
        if (threadIdx.x % 4 == 0 && first_row + row < p.seqlen_q)
          p.deltas[statistic_of(first_row + row)] = terms[i].delta;
      }
    }
  }

  __device__ __forceinline__ void step(float (&acc)[kResults][D / 2], const Tile (&tiles)[2],
                                       const Terms (&rows)[2], const Terms* columns) const {
    float products[2][kTokens / 2];  // the scores, and dP
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto own = ptx::WgmmaDescriptor::at(shared.operands.rows[i].address());
      const auto other = ptx::WgmmaDescriptor::at(tiles[i].address());
#pragma unroll
      for (int k = 0; k < D / 16; ++k)
        ptx::wgmma<T>(products[i], own + Tile::step_bytes(k), other + Tile::step_bytes(k), k > 0);
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::fence_operand(products[0]), ptx::fence_operand(products[1]);

    uint32_t weights[kResults][kTokens / 4];  // dS, and P
#pragma unroll
    for (int pair = 0; pair < kTokens / 4; ++pair) {
      float probs[2], slopes[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int at = 2 * pair + i;
        const Terms row = rows[row_of(at)], column = columns[thread_first_column() + column_of(at)];
        const Terms query = kRowsAreKeys ? column : row, key = kRowsAreKeys ? row : column;
        // Under a huge bias, the rounding of the log-sum-exp alone could make it overflow.
        probs[i] = ptx::exp2(fminf(fmaf(products[0][at], p.scale.usual, key.offset) + query.offset, 0.0f));
        slopes[i] = probs[i] * (products[1][at] - query.delta);
      }
      weights[0][pair] = pack_pair<T>(slopes[0], slopes[1]);
      if constexpr (kRowsAreKeys) weights[1][pair] = pack_pair<T>(probs[0], probs[1]);
    }

#pragma unroll
    for (int i = 0; i < kResults; ++i) ptx::fence_operand(acc[i]), ptx::fence_operand(weights[i]);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kResults; ++i) {
      const auto other = ptx::WgmmaDescriptor::at(tiles[i].address(), Tile::kSlabBytes);
#pragma unroll
      for (int k = 0; k < kTokens / 16; ++k)
        ptx::wgmma<T, true>(acc[i], weights[i] + 4 * k, other + Tile::step_bytes(k, true), true);
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
#pragma unroll
    for (int i = 0; i < kResults; ++i) ptx::fence_operand(acc[i]);
  }

  // Through q's own tile.
  __device__ __forceinline__ void store_queries(const float (&acc)[D / 2]) const {
    const Tile& tile = shared.operands.rows[0];
    tile.template stage<T>(acc, warp_row);
    ptx::fence_proxy_async();
    __syncthreads();
    if (threadIdx.x != 0) return;
    for (int slab = 0; slab < Tile::kSlabs; ++slab)
      ptx::tma_store(maps.grad_q, {64 * slab, first_row, head, sample},
                     tile.address() + slab * Tile::kSlabBytes);
    ptx::tma_store_commit();
    ptx::tma_store_wait();
  }

  __device__ __forceinline__ void store_keys(const float (&acc)[kResults][D / 2]) const {
    ptx::cluster_sync();  // no block reads its operands any more
    const FragmentShare share{split, splits, kResults * kResultFragments};
    shared.inbox.exchange(acc[0], share, ptx::shared_address(&shared.inbox_full));
    for (int nth = 0; nth < share.count; ++nth) {
      const int fragment = share.first + nth;
      const Floats<4> total = shared.inbox.total(nth, splits);
      T* to = static_cast<T*>(fragment < kResultFragments ? p.grad_k : p.grad_v) +
              fragment % kResultFragments * 8 + thread_first_column();
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int key = first_row + own_row + 8 * i;
        if (key < p.seqlen_k) store(to + element_of(key), pack<T>(Floats<2>{total[2 * i], total[2 * i + 1]}));
      }
    }
  }
};

template <class Block>
__global__ __launch_bounds__(Block::kThreads, Block::kBlocks) void attention_backward(
    const __grid_constant__ BackwardParams p, const __grid_constant__ BackwardMaps maps,
    const uint32_t splits) {
  const Block block{p, maps, splits, swizzled_shared<typename Block::Shared>()};
  if (threadIdx.x == 0) block.init_barriers();
  __syncthreads();
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  block.run();
}

template <class Block>
Status launch_side(const BackwardParams& p, const BackwardMaps& maps, uint32_t units, uint32_t splits,
                   Stream stream) {
  const LaunchShape shape{dim3(units * splits), dim3(Block::kThreads), sizeof(typename Block::Shared),
                          splits};
  return launch<attention_backward<Block>>(shape, stream, p, maps, splits);
}

template <class T, int D>
Status launch_backward(const BackwardParams& p, const DeviceFacts& device, Stream stream) {
  using OfKeys = AttentionBackward<T, D, true>;
  BackwardMaps maps;
  Status status;
  const auto map = [&](CUtensorMap* to, const void* data, int tokens) {
    const int64_t width = int64_t{p.heads} * D;
    const MappedTensor tensor{data, {D, tokens, p.heads, p.batch}, {width, D, width * tokens}};
    if (status.ok()) status = make_tensor_map(to, tensor, kBackwardTokens);
  };
  map(&maps.queries[0], p.q.data, p.seqlen_q), map(&maps.queries[1], p.grad, p.seqlen_q);
  map(&maps.keys[0], p.k.data, p.seqlen_k), map(&maps.keys[1], p.v.data, p.seqlen_k);
  map(&maps.grad_q, p.grad_q, p.seqlen_q);
  if (!status.ok()) return status;

  const auto units = [&](int tokens) { return p.batch * p.heads * ceil_div(tokens, kBackwardTokens); };
  status = launch_side<AttentionBackward<T, D, false>>(p, maps, units(p.seqlen_q), 1, stream);
  const int wave = OfKeys::kBlocks * device.multiprocessors * 7 / 8;  // clusters leave some SMs over
  const int splits = std::clamp(wave / units(p.seqlen_k), 2, kMaxQuerySplits);
  return status.ok() ? launch_side<OfKeys>(p, maps, units(p.seqlen_k), splits, stream) : status;
}

}  // namespace ltx::attention
