// The parts of the epilogue, for every kernel.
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
__device__ __forceinline__ float bias_of(const Projection& projection, int n_idx) {
  return projection.bias && n_idx < projection.n
             ? static_cast<float>(static_cast<const T*>(projection.bias)[n_idx])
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

// For N neighbouring columns of one row. Loading comes apart, so that a kernel can do it early.
template <class T, int N>
struct GateAndResidual {
  Packed<T, N> gate, table, residual;

  __device__ __forceinline__ void load(const Params& p, int m_idx, int n_idx) {
    if (p.gate) gate = ltx::load<T, N>(row_of<T>(p.gate, m_idx / p.rows_per_gate) + n_idx);
    if (p.gate_table) table = ltx::load<T, N>(row_of<T>(p.gate_table, 0) + n_idx);
    if (p.residual) residual = ltx::load<T, N>(row_of<T>(p.residual, m_idx) + n_idx);
  }

  __device__ __forceinline__ Floats<N> apply(const Params& p, Floats<N> y) const {
    if (p.gate) y = y * (p.gate_table ? gate.floats() + table.floats() : gate.floats());
    return p.residual ? y + residual.floats() : y;
  }
};

}  // namespace ltx::gemm
