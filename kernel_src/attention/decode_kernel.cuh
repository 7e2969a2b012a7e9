// Attention of a few queries, bound by reading the KV cache (flash-decoding).
//
// The heads of a GQA group are packed into the rows of one MMA tile. The KV cache is split over blocks and
// then over warps, and each warp streams its own part with no barrier. The splits combine in a fixed order.
#pragma once

#include "attention/combine.cuh"
#include "attention/tile_scheduler.cuh"
#include "device/shared_tile.cuh"

namespace ltx::attention {
// Each arch's source needs kernels of its own, under its own symbols.
namespace {

// Blocks run (sample, tile of rows, split, kv head): neighbours read neighbouring bytes of the KV cache.
struct DecodeGrid {
  Divisor<uint32_t> kv_heads, splits, row_tiles, group;
};

template <class T, class Tiles>
__global__ __launch_bounds__(Tiles::kWarps* kWarpSize) void decode_attention(
    const __grid_constant__ Params p, const __grid_constant__ DecodeGrid grid) {
  constexpr int D = Tiles::kHeadDim, kBlockN = Tiles::kBlockN, kStages = Tiles::kStages,
                kWarps = Tiles::kWarps;
  using Tile = SharedTile<kBlockN, D>;
  constexpr int kWarpBytes = 2 * Tile::kBytes * kStages;
  extern __shared__ __align__(128) char decode_memory[];
  __shared__ SoftmaxStats stats[kWarps][kWarpRows];

  const int warp = threadIdx.x / kWarpSize;
  const Division<uint32_t> by_head = divide(blockIdx.x, grid.kv_heads);
  const Division<uint32_t> by_split = divide(by_head.quotient, grid.splits);
  const Division<uint32_t> by_tile = divide(by_split.quotient, grid.row_tiles);
  const int sample = by_tile.quotient, split = by_split.remainder, kv_head = by_head.remainder;
  const int splits = grid.splits.value;
  const int first_row = by_tile.remainder * kWarpRows;
  const int rows = min(kWarpRows, p.seqlen_q * static_cast<int>(grid.group.value) - first_row);
  // (query, head) of a row of the tile. Rows past the end repeat the last.
  const auto place_of = [&](int row) {
    const Division<uint32_t> by_group = divide<uint32_t>(first_row + min(row, rows - 1), grid.group);
    return make_int2(by_group.quotient, kv_head * grid.group.value + by_group.remainder);
  };
  const int2 places[2] = {place_of(thread_first_row()), place_of(thread_first_row() + 8)};
  const auto split_of = [&](const SeqlenInfo& keys) {
    const Range all = keys.n_block_range<kBlockN>({0, p.seqlen_q});
    const int each = divide<uint32_t>(all.end - all.begin + splits - 1, grid.splits).quotient;
    return Range{all.begin + split * each, min(all.begin + (split + 1) * each, all.end)};
  };

  // The first keys and values start for L2 while the kernel before this one ends. That is safe even if
  // it is still writing them or the length: nothing is kept, and any length is within the capacity.
  const SeqlenInfo guess(p, sample);
  const Range early = split_of(guess);
  const int early_end =
      min(min(early.end, early.begin + kWarps * Tiles::kPrefetchTiles) * kBlockN, guess.length);
  for (int key = early.begin * kBlockN + threadIdx.x; key < early_end; key += kWarps * kWarpSize) {
    for (int column = 0; column < p.head_dim; column += 64) {
      ptx::prefetch_line_to_l2(head_start<T>(p.k, sample, key, kv_head) + column);
      ptx::prefetch_line_to_l2(head_start<T>(p.v, sample, key, kv_head) + column);
    }
  }
  ptx::pdl_wait();

  const SeqlenInfo keys(p, sample);
  const Range tiles = split_of(keys);
  const uint32_t own_memory = ptx::shared_address(decode_memory) + warp * kWarpBytes;
  const auto tile_at = [&](int stage, int which) {
    return Tile{own_memory + (2 * stage + which) * Tile::kBytes};
  };
  const auto load = [&](int stage, int tile) {
    const auto load_one = [&](int which, const Heads& from) {
      tile_at(stage, which)
          .template load<kWarpSize>(head_start<T>(from, sample, tile * kBlockN, kv_head), from.token_stride,
                                    keys.length - tile * kBlockN, p.head_dim);
    };
    if (tile < tiles.end) load_one(0, p.k), load_one(1, p.v);
    ptx::cp_async_commit();
  };

  uint32_t queries[D / 16][4];
#pragma unroll
  for (int i = 0; i < D / 4; ++i) {
    const int column = column_of(2 * i) + thread_first_column();
    const T* from = head_start<T>(p.q, sample, places[i % 2].x, places[i % 2].y) + column;
    queries[i / 4][i % 4] = column < p.head_dim ? *reinterpret_cast<const uint32_t*>(from) : 0;
  }
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) load(stage, tiles.begin + warp + stage * kWarps);

  const auto query_fragment = [&](int, int step, uint32_t (&to)[4]) {
    memcpy(to, queries[step], sizeof(to));
  };
  const ScoreScale scale(p, p.mask.data);
  Softmax<T> softmax;
  float out[1][D / 2] = {};
#pragma unroll 1
  for (int tile = tiles.begin + warp, stage = 0; tile < tiles.end;
       tile += kWarps, stage = (stage + 1) % kStages) {
    if (tile + Tiles::kReleaseTiles * kWarps >= tiles.end) ptx::pdl_launch_dependents();
    ptx::cp_async_wait<kStages - 1>();
    __syncwarp();
    float scores[1][kBlockN / 2] = {};
    warp_gemm_nt<T>(scores, query_fragment, tile_at(stage, 0));
    if (p.softcap != 0.0f) apply_softcap(scores[0], p.softcap);
    if (p.mask.data) {
      add_mask(scores[0], p, tile * kBlockN, {p.mask, sample, places[0].y, places[0].x},
               {p.mask, sample, places[1].y, places[1].x});
    }
    if (!keys.is_unmasked({0, p.seqlen_q}, {tile * kBlockN, (tile + 1) * kBlockN})) {
      mask_outside(scores[0], tile * kBlockN, keys.key_range(places[0].x), keys.key_range(places[1].x));
    }
    uint32_t probs[1][kBlockN / 4];
    if (!softmax.try_lazy_step(scores[0], scale, probs[0]))
      softmax.step(scores[0], scale, probs[0]).apply(out[0]);
    warp_gemm_nn<T>(out, probs, tile_at(stage, 1));
    __syncwarp();
    load(stage, tile + kStages * kWarps);
  }

  // Each warp leaves its result in its own stages, which no copy is writing any more.
  const auto partial = [&](int of_warp, int row) {
    return reinterpret_cast<float*>(decode_memory + of_warp * kWarpBytes) + row * D;
  };
  softmax.finalize().apply(out[0]);
#pragma unroll
  for (int i = 0; i < D / 2; i += 2) {
    const int row = thread_first_row() + 8 * row_of(i);
    if (row < rows)
      *reinterpret_cast<float2*>(partial(warp, row) + column_of(i) + thread_first_column()) = {out[0][i],
                                                                                               out[0][i + 1]};
  }
  if (thread_first_column() == 0) {
#pragma unroll
    for (int row = 0; row < 2; ++row)
      stats[warp][thread_first_row() + 8 * row] = {softmax.row_max[row], softmax.row_sum[row]};
  }
  __syncthreads();

#pragma unroll 1
  for (int item = threadIdx.x; item < rows * (D / 4); item += kWarps * kWarpSize) {
    const int row = item / (D / 4), column = item % (D / 4) * 4;
    if (column >= p.head_dim) continue;
    float row_max = -FLT_MAX, row_sum = 0.0f;
#pragma unroll
    for (int each = 0; each < kWarps; ++each) row_max = fmaxf(row_max, stats[each][row].row_max);
    Floats<4> combined{};
#pragma unroll
    for (int each = 0; each < kWarps; ++each) {
      const float weight = stats[each][row].weight(row_max);
      combined = combined + ltx::load<float, 4>(partial(each, row) + column).floats() * weight;
      row_sum += weight;
    }
    combined = combined * inverse_or_zero(row_sum);

    const int2 place = place_of(row);
    const int64_t out_row = output_row(p, sample, place.x, place.y);
    if (splits == 1) {
      store(static_cast<T*>(p.out) + out_row * p.head_dim + column, pack<T>(combined));
      if (column == 0) write_lse(p, sample, place.y, place.x, scale, row_max, row_sum);
    } else {
      store(p.workspace + (out_row * splits + split) * p.head_dim + column, pack<float>(combined));
      if (column == 0) split_stats(p, splits)[out_row * splits + split] = {row_max, row_sum};
    }
  }
}

template <class T, class Tiles>
Status launch_decode(const Params& p, int splits, Stream stream) {
  const int group = p.heads / p.kv_heads;
  const int row_tiles = ceil_div(p.seqlen_q * group, kWarpRows);
  using By = Divisor<uint32_t>;
  const DecodeGrid grid{By(p.kv_heads), By(splits), By(row_tiles), By(group)};
  const LaunchShape shape{dim3(p.batch * row_tiles * splits * p.kv_heads), dim3(Tiles::kWarps * kWarpSize),
                          decode_shared_bytes<Tiles>()};
  const Status status = launch<decode_attention<T, Tiles>>(shape, stream, p, grid);
  if (!status.ok() || splits == 1) return status;
  return launch<combine_splits<T>>(
      {dim3(p.batch * p.seqlen_q * p.heads), dim3(round_up(p.head_dim, kWarpSize))}, stream, p, splits);
}

}  // namespace
}  // namespace ltx::attention
