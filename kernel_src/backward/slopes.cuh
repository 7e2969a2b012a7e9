// Each activation with its derivative. T is the output type, as in device/activation.cuh.
#pragma once

#include "device/activation.cuh"

namespace ltx::backward {

struct Tangent {
  float value, slope;
};

// Of x * sigmoid(z), where z grows by `z_slope` for each unit of x.
template <class T>
__device__ __forceinline__ Tangent sigmoid_gate_tangent(float x, float z, float z_slope) {
  const float sigmoid = sigmoid_gate<T>(1.0f, z), value = x * sigmoid;
  return {value, fmaf(value * (1.0f - sigmoid), z_slope, sigmoid)};
}

template <class T>
struct SiluTangent {
  __device__ __forceinline__ Tangent operator()(float x) const { return sigmoid_gate_tangent<T>(x, x, 1.0f); }
};

template <class T>
struct GeluTanhTangent {
  __device__ __forceinline__ Tangent operator()(float x) const {
    constexpr float kLinear = 1.5957691216057308f, kCubic = 0.044715f * kLinear;
    const float square = fminf(x * x, 1e4f);  // long saturated there; infinity times zero would be NaN
    return sigmoid_gate_tangent<T>(x, x * fmaf(square, kCubic, kLinear), fmaf(square, 3 * kCubic, kLinear));
  }
};

template <class T>
struct GeluTangent {
  __device__ __forceinline__ Tangent operator()(float x) const {
    const float below = fmaf(erff(x * 0.7071067811865476f), 0.5f, 0.5f);
    const float density = 0.3989422804014327f * ptx::exp2(-0.5f * kLog2E * x * x);
    return {x * below, fmaf(x, density, below)};
  }
};

}  // namespace ltx::backward
