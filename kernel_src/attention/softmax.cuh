// The online softmax of a thread's two rows, in base 2, over scores laid out as in mask.cuh.
//
// P = exp2(score - row_max). row_max may lag behind the true maximum: it only has to keep P in range, and the
// row sums show whether it has. So the lazy step takes no maximum and rescales nothing; when a sum is too
// large, it goes back to the scores and does both.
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

// Takes scores to exponents. fmaf(score, scale, -row_max) leaves the largest score the rounding error of
// row_max, which past 2^24 exceeds one and soon takes all of P to zero or infinity. There the next power of
// two is the scale, whose products are exact; a score's own rounding moves its P about as much.
class ScoreScale {
 public:
  // With a mask, the scores have been scaled when it was added.
  __device__ __forceinline__ ScoreScale(const Params& p, bool is_masked)
      : usual(is_masked ? 1.0f : p.scale.usual), exact_(is_masked ? 1.0f : p.scale.exact) {}

  __device__ __forceinline__ static bool is_usual(float row_max) { return fabsf(row_max) < kHuge; }
  __device__ __forceinline__ float for_max(float row_max) const { return is_usual(row_max) ? usual : exact_; }
  __device__ __forceinline__ float scaled_max(float score) const { return score * for_max(score * usual); }
  __device__ __forceinline__ float true_exponent(float row_max) const {
    return is_usual(row_max) ? row_max : row_max * __fdividef(usual, exact_);
  }

  const float usual;

 private:
  static constexpr float kHuge = 0x1p24f;

  const float exact_;
};

// For a kernel with no register to spare, which starts again if a row_max has ended up huge. Rounded up, one
// that is huge only on the way cannot make P overflow.
struct UniformScale {
  float value;

  __device__ __forceinline__ float for_max(float) const { return value; }
  __device__ __forceinline__ float scaled_max(float score) const { return __fmul_ru(score, value); }
};

__device__ __forceinline__ float inverse_or_zero(float row_sum) {
  return row_sum == 0.0f ? 0.0f : 1.0f / row_sum;
}

__device__ __forceinline__ void write_lse(const Params& p, int sample, int head, int query, ScoreScale scale,
                                          float row_max, float row_sum) {
  if (p.lse == nullptr) return;
  const float log2_sum = row_sum == 0.0f ? -INFINITY : scale.true_exponent(row_max) + log2f(row_sum);
  p.lse[(int64_t{sample} * p.heads + head) * p.seqlen_q + query] = log2_sum / kLog2E;
}

template <class T>
struct Softmax {
  // P in type T, and sums of up to 2^30 of it times any value, stay far from overflow.
  static constexpr float kSumLimit = std::is_same_v<T, __half> ? 0x1p14f : 0x1p24f;

  float row_max[2] = {-FLT_MAX, -FLT_MAX};  // finite, so that a hidden score gives zero, not NaN
  float row_sum[2] = {0.0f, 0.0f};          // this thread's share, until finalize()

  // Raises row_max to the true maximum. The caller scales its output by the result.
  template <int N, class Scale>
  __device__ __forceinline__ RowFactors step(const float (&scores)[N], Scale scale,
                                             uint32_t (&probs)[N / 2]) {
    float tile_max[2] = {scores[0], scores[2]};
#pragma unroll
    for (int i = 1; i < N; ++i) tile_max[row_of(i)] = fmaxf(tile_max[row_of(i)], scores[i]);
    RowFactors rescale, scales;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float new_max = fmaxf(row_max[row], scale.scaled_max(warp_max(tile_max[row], 4)));
      rescale.rows[row] = ptx::exp2(row_max[row] - new_max);
      row_max[row] = new_max;
      scales.rows[row] = scale.for_max(new_max);
    }
    const float2 sums = exponentiate(scores, scales, probs);
    row_sum[0] = fmaf(row_sum[0], rescale.rows[0], sums.x);
    row_sum[1] = fmaf(row_sum[1], rescale.rows[1], sums.y);
    return rescale;
  }

  // Keeps row_max. If that fails for any row of the warp, nothing has changed: call step().
  template <int N>
  __device__ __forceinline__ bool try_lazy_step(const float (&scores)[N], ScoreScale scale,
                                                uint32_t (&probs)[N / 2]) {
    const float2 sums = exponentiate(scores, {{scale.usual, scale.usual}}, probs);
    const bool is_usual = scale.is_usual(row_max[0]) & scale.is_usual(row_max[1]);
    if (!__all_sync(kFullWarp, is_usual & (sums.x + sums.y <= kSumLimit))) return false;
    row_sum[0] += sums.x;
    row_sum[1] += sums.y;
    return true;
  }

  __device__ __forceinline__ bool has_huge_max() const {
    const auto is_huge = [](float value) { return !ScoreScale::is_usual(value) && value != -FLT_MAX; };
    return is_huge(row_max[0]) || is_huge(row_max[1]);
  }

  // Completes the sums, and returns what normalises the output.
  __device__ __forceinline__ RowFactors finalize() {
    row_sum[0] = warp_sum(row_sum[0], 4);
    row_sum[1] = warp_sum(row_sum[1], 4);
    return {{inverse_or_zero(row_sum[0]), inverse_or_zero(row_sum[1])}};
  }

  // After finalize(). `upper_query` is the thread's first row.
  __device__ __forceinline__ void write_lse_rows(const Params& p, int sample, int head, int upper_query,
                                                 ScoreScale scale) const {
    if (p.lse == nullptr || thread_first_column() != 0) return;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int query = upper_query + 8 * row;
      if (query < p.seqlen_q) write_lse(p, sample, head, query, scale, row_max[row], row_sum[row]);
    }
  }

  // P comes out in the layout of P V's A operand.
  template <int N>
  __device__ __forceinline__ float2 exponentiate(const float (&scores)[N], RowFactors scales,
                                                 uint32_t (&probs)[N / 2]) const {
    float sums[4];
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      float pair[2];
#pragma unroll
      for (int j = i; j < i + 2; ++j) {
        pair[j - i] = ptx::exp2(fmaf(scores[j], scales.rows[row_of(j)], -row_max[row_of(j)]));
        sums[j % 4] = j < 4 ? pair[j - i] : sums[j % 4] + pair[j - i];
      }
      probs[i / 2] = pack_pair<T>(pair[0], pair[1]);
    }
    return {sums[0] + sums[1], sums[2] + sums[3]};
  }
};

}  // namespace ltx::attention
