// T is the output type. The 16-bit forms are a few instructions each, so that they keep up with
// memory; their relative error, under 1e-4 wherever fp16 has normal values, is lost in the rounding.
#pragma once

#include "ptx/approx.cuh"

namespace ltx {

constexpr float kLog2E = 1.4426950408889634f;

// x * sigmoid(z). It saturates to x and to zero: an infinite exponential divides to zero.
template <class T>
__device__ __forceinline__ float sigmoid_gate(float x, float z) {
  if constexpr (sizeof(T) == 4) {
    return x / (1.0f + expf(-z));
  } else {
    return x * ptx::reciprocal(1.0f + ptx::exp2(-kLog2E * z));
  }
}

template <class T>
struct Silu {
  __device__ __forceinline__ float operator()(float x) const { return sigmoid_gate<T>(x, x); }
};

// (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
template <class T>
struct GeluTanh {
  __device__ __forceinline__ float operator()(float x) const {
    constexpr float kLinear = 1.5957691216057308f;  // 2 * sqrt(2 / pi)
    return sigmoid_gate<T>(x, x * fmaf(x * x, 0.044715f * kLinear, kLinear));
  }
};

template <class T>
struct Gelu {
  __device__ __forceinline__ float operator()(float x) const {
    if constexpr (sizeof(T) == 4) {
      return 0.5f * x * (1.0f + erff(x * 0.7071067811865476f));
    } else {
      // A minimax fit to log2 of the normal tail beyond t on [0, 5.5]; it keeps falling after that.
      const float t = fabsf(x);
      float log_tail = -1.49098691e-6f;
      log_tail = fmaf(log_tail, t, 5.57870072e-5f);
      log_tail = fmaf(log_tail, t, -8.92308505e-4f);
      log_tail = fmaf(log_tail, t, 8.38396201e-3f);
      log_tail = fmaf(log_tail, t, -5.37532011e-2f);
      log_tail = fmaf(log_tail, t, -0.458632712f);
      log_tail = fmaf(log_tail, t, -1.151195f);
      const float tail = ptx::exp2(fmaf(log_tail, t, -1.0f));
      return x * (x < 0.0f ? tail : 1.0f - tail);
    }
  }
};

}  // namespace ltx
