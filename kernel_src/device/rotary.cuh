// Rotary embeddings. Each element has its own cosine and sine, as in the models' tables.
#pragma once

#include "device/vector.cuh"
#include "ptx/approx.cuh"

namespace ltx {

__device__ __forceinline__ float2 rotate(float2 pair, float2 cos, float2 sin) {
  return {fmaf(pair.x, cos.x, -pair.y * sin.x), fmaf(pair.y, cos.y, pair.x * sin.y)};
}

// With each product rounded to T.
template <class T>
__device__ __forceinline__ float2 rotate_rounding(float2 pair, float2 cos, float2 sin) {
  const auto times = [](float a, float b) { return rounded<T>(a * b); };
  return {times(pair.x, cos.x) - times(pair.y, sin.x), times(pair.y, cos.y) + times(pair.x, sin.y)};
}

// (cos, sin) of an angle of any size, to the precision that an output of type T needs.
template <class T>
__device__ __forceinline__ float2 cos_sin(float angle) {
  if constexpr (sizeof(T) == 4) {
    float2 result;
    sincosf(angle, &result.y, &result.x);
    return result;
  } else {
    // Whole turns come off first, in two parts: the fast instructions drift with the angle.
    constexpr float kRounder = 12582912.0f;  // 1.5 * 2^23
    const float turns = fmaf(angle, 0.15915494309189535f, kRounder) - kRounder;
    return ptx::cos_sin(fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831854820251465f, angle)));
  }
}

// Lane 2i turns with lane 2i + 1.
template <int N>
__device__ __forceinline__ void rotate_adjacent(Floats<N>& x, const Floats<N>& cos, const Floats<N>& sin) {
#pragma unroll
  for (int i = 0; i < N; i += 2) {
    const float2 turned = rotate({x[i], x[i + 1]}, {cos[i], cos[i + 1]}, {sin[i], sin[i + 1]});
    x[i] = turned.x;
    x[i + 1] = turned.y;
  }
}

// Lane i of a vector from the first half of a head turns with lane i of its twin in the second.
template <auto kRotate = rotate, int N>
__device__ __forceinline__ void rotate_halves(Floats<N> (&x)[2], const Floats<N> (&cos)[2],
                                              const Floats<N> (&sin)[2]) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const float2 turned = kRotate({x[0][i], x[1][i]}, {cos[0][i], cos[1][i]}, {sin[0][i], sin[1][i]});
    x[0][i] = turned.x;
    x[1][i] = turned.y;
  }
}

template <int N>
__device__ __forceinline__ Floats<2 * N> repeat_for_pairs(const Floats<N>& values) {
  Floats<2 * N> result;
#pragma unroll
  for (int i = 0; i < 2 * N; ++i) result[i] = values[i / 2];
  return result;
}

}  // namespace ltx
