// What both 8-bit kernels do for a warp's 16 queries, whose scores lie as mask.cuh says.
#pragma once

#include "attention/int8/tiles.h"
#include "attention/softmax.cuh"
#include "attention/tile_scheduler.cuh"
#include "device/int8.cuh"

namespace ltx::attention {

__device__ __forceinline__ int64_t kv_head_index(const Params& p, const WorkTile& work) {
  return int64_t{work.sample} * p.kv_heads + work.kv_head;
}

// From global memory to the A operands of Q K^T. A score in base 2 is the integer one, times its keys' scale,
// times the result, which is not negative, and is infinite for a query that is not finite.
template <class T, int D>
__device__ __forceinline__ RowFactors quantize_queries(const Params& p, const WorkTile& work, int first_query,
                                                       uint32_t (&operands)[D / 32][4]) {
  RowFactors scales;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int query = min(first_query + thread_first_row() + 8 * row, p.seqlen_q - 1);
    const T* own = head_start<T>(p.q, work.sample, query, work.head) + 2 * thread_first_column();
    Floats<4> values[D / 16];
    float largest = 0.0f, zero = 0.0f;
#pragma unroll
    for (int i = 0; i < D / 16; ++i) {
      values[i] = load<T, 4>(own + 16 * i).floats();
      largest = fmaxf(largest, amax(values[i]));
      zero = fmaf(sum(values[i]), 0.0f, zero);
    }
    const float scale = int8_scale(warp_max(nan_to_infinity(largest + zero), 4));
    const float inverse = copysignf(1.0f / scale, p.scale.usual);
#pragma unroll
    for (int i = 0; i < D / 16; ++i)
      operands[i / 2][i % 2 * 2 + row] = pack_four_int8(values[i].values, inverse);
    scales.rows[row] = scale * fabsf(p.scale.usual);
  }
  return scales;
}

// For a tile at an edge or under a mask. The scores are in base 2 already.
template <int N>
__device__ __forceinline__ void mask_scores(float (&scores)[N], const Params& p, const WorkTile& work,
                                            const SeqlenInfo& keys, int first_query, int first_key) {
  if (p.mask.data) {
    const MaskRow row(p.mask, work.sample, work.head, 0);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (row_of(i) == 1) continue;
      const float bias =
          row.bias(p.mask, min(first_key + thread_first_column() + column_of(i), p.seqlen_k - 1));
      scores[i] += bias, scores[i + 2] += bias;
    }
  }
  const int query = first_query + thread_first_row();
  mask_outside(scores, first_key, keys.key_range(query), keys.key_range(query + 8));
}

// Integers have no NaN, so it comes back here: `factors` is a query's scale times that of any of its tiles.
__device__ __forceinline__ RowFactors nan_unless_finite(RowFactors normalize, RowFactors factors) {
  return {{fmaf(factors.rows[0], 0.0f, normalize.rows[0]), fmaf(factors.rows[1], 0.0f, normalize.rows[1])}};
}

// Straight from the registers: it happens once for thousands of keys.
template <class T, int N>
__device__ __forceinline__ void store_rows(const Params& p, const WorkTile& work, int first_query,
                                           const float (&out)[N]) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int query = first_query + thread_first_row() + 8 * row;
    if (query >= p.seqlen_q) break;
    T* own =
        static_cast<T*>(p.out) + output_row(p, work.sample, query, work.head) * 2 * N + thread_first_column();
#pragma unroll
    for (int i = 2 * row; i < N; i += 4)
      *reinterpret_cast<uint32_t*>(own + column_of(i)) = pack_pair<T>(out[i], out[i + 1]);
  }
}

}  // namespace ltx::attention
