// A thread's share of a row that stays in registers.
#pragma once

#include "device/fp8.cuh"
#include "device/reduce.cuh"
#include "rowwise/rows.cuh"

namespace ltx::rowwise {

// A thread's V vectors of one row, as they were loaded.
template <class T, int V>
struct Slice {
  static constexpr int N = kVectorLanes<T>;
  Packed<T, N> vectors[V];

  __device__ __forceinline__ void load(const Row<N>& row, const uint32_t (&at)[V]) {
#pragma unroll
    for (int v = 0; v < V; ++v) vectors[v] = row.template packed<T>(at[v]);
  }

  __device__ __forceinline__ Floats<N> operator[](int v) const { return vectors[v].floats(); }
};

template <int V, class Body>
__device__ __forceinline__ void for_each(Body body) {
#pragma unroll
  for (int v = 0; v < V; ++v) body(v);
}

// By the whole block. A vector that is not inside(v) repeats one of the same row, and is not written.
template <int V, class Inside>
__device__ __forceinline__ void write_quantized(const QuantizedRows& out, uint32_t row, uint32_t vectors,
                                                const Floats<kFp8Lanes> (&x)[V], const uint32_t (&at)[V],
                                                Inside inside) {
  float largest = 0.0f;
  for_each<V>([&](int v) { largest = fmaxf(largest, largest_magnitude(x[v])); });
  const float scale = fp8_scale(row_reduce<2, Larger>(largest)), inverse = 1.0f / scale;

  uint2* values = static_cast<uint2*>(out.values) + uint64_t{row} * vectors;
  float squares = 0.0f;  // of the scaled values, which cannot overflow
  for_each<V>([&](int v) {
    if (!inside(v)) return;
    const Floats<kFp8Lanes> scaled = x[v] * inverse;
    values[at[v]] = pack_fp8(scaled);
    squares += sum_of_squares(scaled);
  });
  squares = row_sum<3>(squares);
  if (threadIdx.x == 0 && inside(0)) out.scales[row] = scale, out.norms[row] = sqrtf(squares) * scale;
}

}  // namespace ltx::rowwise
