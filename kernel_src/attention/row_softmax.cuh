// The online softmax of a thread that has a whole row of scores, as tensor memory gives them. In base 2.
#pragma once

#include "attention/softmax.cuh"

namespace ltx::attention {

template <int N>
__device__ __forceinline__ void mask_outside(float (&row)[N], int first_key, Range seen) {
  const int first = seen.begin - first_key;
  const unsigned count = max(seen.end - seen.begin, 0);
#pragma unroll
  for (int i = 0; i < N; ++i) row[i] = static_cast<unsigned>(i - first) < count ? row[i] : -INFINITY;
}

template <class T>
struct RowSoftmax {
  // To rescale the output is a round trip through tensor memory, so row_max may lag this far behind the true
  // maximum. P then reaches 2^8, which fp16 holds.
  static constexpr float kRescaleThreshold = 8.0f;

  float row_max = -FLT_MAX;  // finite, so that a hidden score gives zero, not NaN
  float row_sum = 0.0f;

  // Returns the factor for the output so far, which is mostly one.
  template <int N>
  __device__ __forceinline__ float step(const float (&scores)[N], ScoreScale scale,
                                        uint32_t (&probs)[N / 2]) {
    Floats<kChains> tile_max;
#pragma unroll
    for (int i = 0; i < N; ++i)
      tile_max[i % kChains] = i < kChains ? scores[i] : fmaxf(tile_max[i % kChains], scores[i]);
    const float new_max = fmaxf(
        row_max, scale.scaled_max(fmaxf(fmaxf(tile_max[0], tile_max[1]), fmaxf(tile_max[2], tile_max[3]))));
    const bool raises = new_max - row_max > kRescaleThreshold;
    const float rescale = raises ? ptx::exp2(row_max - new_max) : 1.0f;
    if (raises) row_max = new_max;
    const float row_scale = scale.for_max(row_max);

    Floats<kChains> sums{};
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      const float first = ptx::exp2(fmaf(scores[i], row_scale, -row_max));
      const float second = ptx::exp2(fmaf(scores[i + 1], row_scale, -row_max));
      sums[i % kChains] += first, sums[i % kChains + 1] += second;
      probs[i / 2] = round_pair(first, second);
    }
    row_sum = fmaf(row_sum, rescale, sum(sums));
    return rescale;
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
