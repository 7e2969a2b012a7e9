// The online softmax of a thread's two rows, in base 2, over scores laid out as in mask.cuh.
//
// Weights are exp2(score - reference). The reference need not be the maximum: it only has to keep the
// weights in range, and the row sums show whether it has. So the lazy step takes no maximum and rescales
// nothing; when a sum is too large, it goes back to the scores and does both.
#pragma once

#include <cfloat>

#include "attention/mask.cuh"
#include "device/reduce.cuh"
#include "ptx/approx.cuh"

namespace ltx::attention {

// Multiplies each of a thread's two rows.
struct RowFactors {
  float rows[2];

  template <int N>
  __device__ __forceinline__ void apply(float (&values)[N]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] *= rows[row_of(i)];
  }
};

// From a row's reference and its sum of weights.
__device__ __forceinline__ float log2_sum(float reference, float total) {
  return total == 0.0f ? -INFINITY : reference + log2f(total);
}

__device__ __forceinline__ float inverse_or_zero(float total) {
  return total == 0.0f ? 0.0f : 1.0f / total;
}

__device__ __forceinline__ void write_lse(const Params& p, int sample, int head, int query,
                                          float log2_total) {
  if (p.lse) p.lse[(int64_t{sample} * p.heads + head) * p.queries + query] = log2_total / kLog2E;
}

template <class T>
struct Softmax {
  // Weights of type T, and sums of up to 2^30 of them times any value, stay far from overflow.
  static constexpr float kSumLimit = std::is_same_v<T, __half> ? 0x1p14f : 0x1p24f;

  float reference[2] = {-FLT_MAX, -FLT_MAX};  // finite, so that a hidden score gives zero, not NaN
  float total[2] = {0.0f, 0.0f};              // this thread's share, until finish()

  // Raises the reference to the maximum. The caller scales its output by the result.
  template <int N>
  __device__ __forceinline__ RowFactors step(const float (&scores)[N], float scale,
                                             uint32_t (&weights)[N / 2]) {
    float largest[2] = {scores[0], scores[2]};
#pragma unroll
    for (int i = 1; i < N; ++i) largest[row_of(i)] = fmaxf(largest[row_of(i)], scores[i]);
    RowFactors shrink;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float raised = fmaxf(reference[row], warp_max(largest[row], 4) * scale);
      shrink.rows[row] = ptx::exp2(reference[row] - raised);
      reference[row] = raised;
    }
    const float2 sums = exponentiate(scores, scale, weights);
    total[0] = fmaf(total[0], shrink.rows[0], sums.x);
    total[1] = fmaf(total[1], shrink.rows[1], sums.y);
    return shrink;
  }

  // Keeps the reference. If that fails for any row of the warp, nothing has changed: call step().
  template <int N>
  __device__ __forceinline__ bool try_lazy_step(const float (&scores)[N], float scale,
                                                uint32_t (&weights)[N / 2]) {
    const float2 sums = exponentiate(scores, scale, weights);
    if (!__all_sync(kFullWarp, sums.x + sums.y <= kSumLimit)) return false;
    total[0] += sums.x;
    total[1] += sums.y;
    return true;
  }

  // Completes the sums, and returns what normalises the output.
  __device__ __forceinline__ RowFactors finish() {
    total[0] = warp_sum(total[0], 4);
    total[1] = warp_sum(total[1], 4);
    return {{inverse_or_zero(total[0]), inverse_or_zero(total[1])}};
  }

  // After finish(). `upper_query` is the thread's first row.
  __device__ __forceinline__ void write_lse_rows(const Params& p, int sample, int head,
                                                 int upper_query) const {
    if (p.lse == nullptr || thread_first_column() != 0) return;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int query = upper_query + 8 * row;
      if (query < p.queries) write_lse(p, sample, head, query, log2_sum(reference[row], total[row]));
    }
  }

 private:
  // The weights come out as the next product's left operand wants them.
  template <int N>
  __device__ __forceinline__ float2 exponentiate(const float (&scores)[N], float scale,
                                                 uint32_t (&weights)[N / 2]) const {
    float sums[4];
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      float pair[2];
#pragma unroll
      for (int j = i; j < i + 2; ++j) {
        pair[j - i] = ptx::exp2(fmaf(scores[j], scale, -reference[row_of(j)]));
        sums[j % 4] = j < 4 ? pair[j - i] : sums[j % 4] + pair[j - i];
      }
      weights[i / 2] = pack_pair<T>(pair[0], pair[1]);
    }
    return {sums[0] + sums[1], sums[2] + sums[3]};
  }
};

}  // namespace ltx::attention
