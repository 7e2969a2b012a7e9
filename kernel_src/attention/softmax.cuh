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

// Takes scores to exponents. fmaf(score, scale, -reference) leaves the maximum itself the rounding error of
// its reference, which past 2^24 exceeds one and soon takes every weight to zero or infinity. There the next
// power of two is the scale, whose products are exact; a score's own rounding moves its weight about as much.
class ScoreScale {
 public:
  __device__ __forceinline__ explicit ScoreScale(float scale) : usual_(scale) {
    exact_ = __uint_as_float((__float_as_uint(scale) + kFraction) & ~kFraction);
  }
  // With a mask, the scores have been scaled when it was added.
  __device__ __forceinline__ ScoreScale(const Params& p, bool is_masked)
      : ScoreScale(is_masked ? 1.0f : p.scale * kLog2E) {}

  __device__ __forceinline__ float beside(float reference) const {
    return fabsf(reference) < kHuge ? usual_ : exact_;
  }
  __device__ __forceinline__ float reference_for(float score) const { return score * beside(score * usual_); }
  __device__ __forceinline__ float true_exponent(float reference) const {
    return fabsf(reference) < kHuge ? reference : reference * __fdividef(usual_, exact_);
  }

 private:
  static constexpr uint32_t kFraction = 0x7fffff;
  static constexpr float kHuge = 0x1p24f;

  float usual_, exact_;
};

__device__ __forceinline__ float inverse_or_zero(float total) {
  return total == 0.0f ? 0.0f : 1.0f / total;
}

// From a row's reference and its sum of weights.
__device__ __forceinline__ void write_lse(const Params& p, int sample, int head, int query, ScoreScale scale,
                                          float reference, float total) {
  if (p.lse == nullptr) return;
  const float log2_total = total == 0.0f ? -INFINITY : scale.true_exponent(reference) + log2f(total);
  p.lse[(int64_t{sample} * p.heads + head) * p.queries + query] = log2_total / kLog2E;
}

template <class T>
struct Softmax {
  // Weights of type T, and sums of up to 2^30 of them times any value, stay far from overflow.
  static constexpr float kSumLimit = std::is_same_v<T, __half> ? 0x1p14f : 0x1p24f;

  float reference[2] = {-FLT_MAX, -FLT_MAX};  // finite, so that a hidden score gives zero, not NaN
  float total[2] = {0.0f, 0.0f};              // this thread's share, until finish()
  float row_scales[2] = {1.0f, 1.0f};         // any will do beside the first reference

  // Raises the reference to the maximum. The caller scales its output by the result.
  template <int N>
  __device__ __forceinline__ RowFactors step(const float (&scores)[N], ScoreScale scale,
                                             uint32_t (&weights)[N / 2]) {
    float largest[2] = {scores[0], scores[2]};
#pragma unroll
    for (int i = 1; i < N; ++i) largest[row_of(i)] = fmaxf(largest[row_of(i)], scores[i]);
    RowFactors shrink;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float raised = fmaxf(reference[row], scale.reference_for(warp_max(largest[row], 4)));
      shrink.rows[row] = ptx::exp2(reference[row] - raised);
      reference[row] = raised;
      row_scales[row] = scale.beside(raised);
    }
    const float2 sums = exponentiate(scores, weights);
    total[0] = fmaf(total[0], shrink.rows[0], sums.x);
    total[1] = fmaf(total[1], shrink.rows[1], sums.y);
    return shrink;
  }

  // Keeps the reference. If that fails for any row of the warp, nothing has changed: call step().
  template <int N>
  __device__ __forceinline__ bool try_lazy_step(const float (&scores)[N], uint32_t (&weights)[N / 2]) {
    const float2 sums = exponentiate(scores, weights);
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
  __device__ __forceinline__ void write_lse_rows(const Params& p, int sample, int head, int upper_query,
                                                 ScoreScale scale) const {
    if (p.lse == nullptr || thread_first_column() != 0) return;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int query = upper_query + 8 * row;
      if (query < p.queries) write_lse(p, sample, head, query, scale, reference[row], total[row]);
    }
  }

 private:
  // The weights come out as the next product's left operand wants them.
  template <int N>
  __device__ __forceinline__ float2 exponentiate(const float (&scores)[N], uint32_t (&weights)[N / 2]) const {
    float sums[4];
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      float pair[2];
#pragma unroll
      for (int j = i; j < i + 2; ++j) {
        pair[j - i] = ptx::exp2(fmaf(scores[j], row_scales[row_of(j)], -reference[row_of(j)]));
        sums[j % 4] = j < 4 ? pair[j - i] : sums[j % 4] + pair[j - i];
      }
      weights[i / 2] = pack_pair<T>(pair[0], pair[1]);
    }
    return {sums[0] + sums[1], sums[2] + sums[3]};
  }
};

}  // namespace ltx::attention
