// The parts that follow a product, for every kernel.
#pragma once

#include "device/activation.cuh"
#include "device/vector.cuh"
#include "gemm/api.h"

namespace ltx::gemm {

template <class T>
__device__ __forceinline__ const T* row_of(const Matrix& matrix, int row) {
  return static_cast<const T*>(matrix.data) + row * matrix.stride;
}

// Zero past the end.
template <class T>
__device__ __forceinline__ float bias_of(const Projection& projection, int feature) {
  return projection.bias && feature < projection.features
             ? static_cast<float>(static_cast<const T*>(projection.bias)[feature])
             : 0.0f;
}

// Calls `body` with the activation as a function of one value, if there is one.
template <class T, class Body>
__device__ __forceinline__ void with_activation(Activation activation, Body body) {
  switch (activation) {
    case Activation::kGelu: return body(Gelu<T>{});
    case Activation::kGeluTanh: return body(GeluTanh<T>{});
    case Activation::kSilu: return body(Silu<T>{});
    case Activation::kNone: return;
  }
}

// For N neighbouring features of one token. Loading comes apart, so that a kernel can do it early.
template <class T, int N>
struct GateAndResidual {
  Packed<T, N> gate, table, residual;

  __device__ __forceinline__ void load(const Params& p, int token, int feature) {
    if (p.gate) gate = ltx::load<T, N>(row_of<T>(p.gate, token / p.tokens_per_gate) + feature);
    if (p.gate_table) table = ltx::load<T, N>(row_of<T>(p.gate_table, 0) + feature);
    if (p.residual) residual = ltx::load<T, N>(row_of<T>(p.residual, token) + feature);
  }

  __device__ __forceinline__ Floats<N> apply(const Params& p, Floats<N> y) const {
    if (p.gate) y = y * (p.gate_table ? gate.floats() + table.floats() : gate.floats());
    return p.residual ? y + residual.floats() : y;
  }
};

}  // namespace ltx::gemm
