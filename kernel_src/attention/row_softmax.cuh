// The online softmax of a thread that has a whole row of scores, as tensor memory gives them. In base 2.
#pragma once

#include "attention/softmax.cuh"

namespace ltx::attention {

template <int N>
__device__ __forceinline__ void hide_unseen(float (&row)[N], int first_key, Range seen) {
  const int first = seen.begin - first_key;
  const unsigned count = max(seen.end - seen.begin, 0);
#pragma unroll
  for (int i = 0; i < N; ++i) row[i] = static_cast<unsigned>(i - first) < count ? row[i] : -INFINITY;
}

template <class T>
struct RowSoftmax {
  // To rescale the output is a round trip through tensor memory, so the reference may lag this far behind
  // the maximum. Weights then reach 2^8, which fp16 holds.
  static constexpr float kSlack = 8.0f;

  float reference = -FLT_MAX;  // finite, so that a hidden score gives zero, not NaN
  float total = 0.0f;

  // Returns the factor for the output so far, which is mostly one.
  template <int N>
  __device__ __forceinline__ float step(const float (&scores)[N], ScoreScale scale,
                                        uint32_t (&weights)[N / 2]) {
    Floats<kChains> largest;
#pragma unroll
    for (int i = 0; i < N; ++i)
      largest[i % kChains] = i < kChains ? scores[i] : fmaxf(largest[i % kChains], scores[i]);
    const float top = fmaxf(
        reference, scale.reference_for(fmaxf(fmaxf(largest[0], largest[1]), fmaxf(largest[2], largest[3]))));
    const bool raises = top - reference > kSlack;
    const float shrink = raises ? ptx::exp2(reference - top) : 1.0f;
    if (raises) reference = top;
    const float row_scale = scale.beside(reference);

    Floats<kChains> sums{};
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      const float first = ptx::exp2(fmaf(scores[i], row_scale, -reference));
      const float second = ptx::exp2(fmaf(scores[i + 1], row_scale, -reference));
      sums[i % kChains] += first, sums[i % kChains + 1] += second;
      weights[i / 2] = round_pair(first, second);
    }
    total = fmaf(total, shrink, sum(sums));
    return shrink;
  }

 private:
  static constexpr int kChains = 4;  // of instructions that do not wait for each other

  // For sm_100, nvcc 13.0 gives pack_pair three instructions, and this one.
  __device__ __forceinline__ static uint32_t round_pair(float first, float second) {
    const auto bits = [](auto pair) { return reinterpret_cast<const uint32_t&>(pair); };
    if constexpr (std::is_same_v<T, __half>) {
      return bits(__floats2half2_rn(first, second));
    } else {
      return bits(__floats2bfloat162_rn(first, second));
    }
  }
};

}  // namespace ltx::attention
