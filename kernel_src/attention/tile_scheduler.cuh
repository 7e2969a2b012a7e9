// The order of the tiles of queries.
//
// Heads go in groups whose keys and values fit in L2 together. Within a group the last queries come
// first: under a causal mask they are the most work, so the short tiles are left to fill the end.
#pragma once

#include <algorithm>

#include "attention/mask.cuh"
#include "device/integer.cuh"

namespace ltx::attention {

struct WorkTile {
  int sample, head, kv_head;
  Range queries;
};

class TileScheduler {
 public:
  TileScheduler(const Params& p, int tile_queries, const DeviceFacts& device)
      : queries_(p.seqlen_q),
        tile_queries_(tile_queries),
        tiles_per_head_(ceil_div(p.seqlen_q, tile_queries)),
        heads_(p.heads),
        heads_per_kv_head_(p.heads / p.kv_heads) {
    const int64_t all_heads = int64_t{p.batch} * p.heads;
    const int64_t kv_bytes = int64_t{2} * std::max(p.seqlen_k, 1) * p.head_dim * size_of(p.dtype);
    // A third of L2: Hopper keeps a copy in each half, and queries and outputs pass through.
    const int64_t fitting = std::max<int64_t>(device.l2_bytes / 3 / kv_bytes, 1) * heads_per_kv_head_.value;
    const int64_t group_heads = std::min(fitting, all_heads);
    tiles_ = all_heads * tiles_per_head_;
    full_groups_ = all_heads / group_heads;
    group_tiles_ = Divisor<uint32_t>(group_heads * tiles_per_head_);
    group_heads_ = Divisor<uint32_t>(group_heads);
    last_group_heads_ = Divisor<uint32_t>(std::max<int64_t>(all_heads % group_heads, 1));
  }

  __host__ __device__ uint32_t tiles() const { return tiles_; }

  __device__ __forceinline__ WorkTile work(uint32_t tile) const {
    const auto [group, within] = divide(tile, group_tiles_);
    const auto [from_end, member] = divide(within, group < full_groups_ ? group_heads_ : last_group_heads_);
    const auto [sample, head] = divide(group * group_heads_.value + member, heads_);
    const int first = (tiles_per_head_ - 1 - from_end) * tile_queries_;
    return {static_cast<int>(sample),
            static_cast<int>(head),
            static_cast<int>(divide(head, heads_per_kv_head_).quotient),
            {first, min(first + tile_queries_, queries_)}};
  }

  // A persistent block's tile in a wave. The order snakes back and forth, which evens out falling costs.
  __device__ __forceinline__ static uint32_t tile_in_wave(uint32_t wave) {
    return wave * gridDim.x + (wave % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  }

 private:
  int queries_, tile_queries_;
  uint32_t tiles_per_head_, tiles_, full_groups_;
  Divisor<uint32_t> heads_, heads_per_kv_head_, group_tiles_, group_heads_, last_group_heads_;
};

template <class T>
__device__ __forceinline__ const T* head_start(const Heads& tensor, int sample, int token, int head) {
  return static_cast<const T*>(tensor.data) + sample * tensor.batch_stride + token * tensor.token_stride +
         head * tensor.head_stride;
}

// The place of one query's head in the output, counted in heads.
__device__ __forceinline__ int64_t output_row(const Params& p, int sample, int query, int head) {
  return (int64_t{sample} * p.seqlen_q + query) * p.heads + head;
}

}  // namespace ltx::attention
