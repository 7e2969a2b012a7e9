// Which keys a query sees, and what is added to its scores.
//
// Scores lie as tensor cores leave them: of each eight keys a thread has two neighbours, for two rows
// that are eight apart. Element i is in row i / 2 % 2.
#pragma once

#include <cmath>

#include "attention/api.h"
#include "device/activation.cuh"
#include "device/vector.cuh"

namespace ltx::attention {

__device__ __forceinline__ constexpr int row_of(int element) {
  return element / 2 % 2;
}

// Counted from the thread's first column.
__device__ __forceinline__ constexpr int column_of(int element) {
  return element / 4 * 8 + element % 2;
}

__device__ __forceinline__ int thread_first_row() {
  return threadIdx.x % 32 / 4;
}

__device__ __forceinline__ int thread_first_column() {
  return threadIdx.x % 4 * 2;
}

struct Range {
  int begin, end;
};

// The keys of one sample.
struct SeqlenInfo {
  int length;
  int causal_offset;  // a query's own key is this far ahead of it
  int window;

  __device__ __forceinline__ SeqlenInfo(const Params& p, int sample)
      : length(p.kv_lengths
                   ? min(max(ptx::load_fresh(p.kv_lengths + sample * p.kv_lengths_stride), 0), p.seqlen_k)
                   : p.seqlen_k),
        causal_offset(length - p.seqlen_q),
        window(p.window) {}

  __device__ __forceinline__ Range key_range(int query) const {
    if (window == 0) return {0, length};
    return {max(query + causal_offset + 1 - window, 0), min(query + causal_offset + 1, length)};
  }

  __device__ __forceinline__ bool is_unmasked(Range queries, Range keys) const {
    return keys.begin >= key_range(queries.end - 1).begin && keys.end <= key_range(queries.begin).end;
  }

  // The tiles of kBlockN keys that any of the queries sees. There is always one, if only of hidden keys.
  template <int kBlockN>
  __device__ __forceinline__ Range n_block_range(Range queries) const {
    const int end = (max(key_range(queries.end - 1).end, 1) + kBlockN - 1) / kBlockN;
    return {min(key_range(queries.begin).begin / kBlockN, end - 1), end};
  }
};

template <int N>
__device__ __forceinline__ void mask_outside(float (&scores)[N], int first_key, Range upper_row,
                                             Range lower_row) {
  const int own = first_key + thread_first_column();
  const Range seen[2] = {{upper_row.begin - own, upper_row.end - own},
                         {lower_row.begin - own, lower_row.end - own}};
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (column_of(i) < seen[row_of(i)].begin || column_of(i) >= seen[row_of(i)].end) scores[i] = -INFINITY;
  }
}

// tanh.approx would be off by a hundredth at a cap of 50.
template <int N>
__device__ __forceinline__ void apply_softcap(float (&scores)[N], float cap) {
  const float slope = __fdividef(2.0f * kLog2E, cap);
#pragma unroll
  for (float& score : scores)
    score = fmaf(ptx::reciprocal(1.0f + ptx::exp2(score * slope)), -2.0f * cap, cap);
}

// One query's row of the mask.
struct MaskRow {
  const char* start;

  __device__ __forceinline__ MaskRow(const Mask& mask, int sample, int head, int query)
      : start(static_cast<const char*>(mask.data) + sample * mask.batch_stride + head * mask.head_stride +
              query * mask.query_stride) {}

  // In base 2, like the scaled scores. A finite value stays finite: the dtype's minimum is not -inf.
  __device__ __forceinline__ float bias(const Mask& mask, int key) const {
    const char* address = start + key * mask.key_stride;
    if (mask.boolean) return *address ? 0.0f : -INFINITY;
    const float value = load_float(mask.dtype, address);
    constexpr float kLowest = -2e38f;
    return (value < kLowest && value != -INFINITY ? kLowest : value) * kLog2E;
  }
};

// Scales the scores too, so the softmax that follows takes a scale of one.
template <int N>
__device__ __forceinline__ void add_mask(float (&scores)[N], const Params& p, int first_key,
                                         MaskRow upper_row, MaskRow lower_row) {
  const int own = first_key + thread_first_column();
  const auto add = [&](bool boolean) {
    Mask mask = p.mask;
    mask.boolean = boolean;  // known here, which takes the test out of the loop
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float bias =
          (row_of(i) ? lower_row : upper_row).bias(mask, min(own + column_of(i), p.seqlen_k - 1));
      scores[i] = fmaf(scores[i], p.scale.usual, bias);
    }
  };
  p.mask.boolean ? add(true) : add(false);
}

}  // namespace ltx::attention
