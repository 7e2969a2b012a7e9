// A thread's share of a row that stays in registers.
#pragma once

#include "device/fp8.cuh"
#include "device/int8.cuh"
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

// Which vectors of a row a thread takes. Past the end it repeats the last one, instead of branching.
template <int V>
struct Share {
  uint32_t vectors, own_vectors, at[V];

  __device__ __forceinline__ Share(uint32_t row_vectors, bool has_row)
      : vectors(row_vectors), own_vectors(has_row ? row_vectors : 0) {
    for_each<V>([&](int v) { at[v] = min(threadIdx.x + v * blockDim.x, vectors - 1); });
  }

  __device__ __forceinline__ bool inside(int v) const { return threadIdx.x + v * blockDim.x < own_vectors; }

  // The sum of term(v), without the repeats.
  template <class Term>
  __device__ __forceinline__ float sum(Term term) const {
    float total = 0.0f;
    for_each<V>([&](int v) { total += __int_as_float(__float_as_int(term(v)) & -int{inside(v)}); });
    return total;
  }
};

// The writers take R rows of x, by the whole block. A row may be named more than once.

template <class T, int R, int V, int N>
__device__ __forceinline__ void write_rows(void* out, const uint32_t (&rows)[R], const Share<V>& share,
                                           const Floats<N> (&x)[R][V]) {
  for_each<R>([&](int r) {
    const OutputRow<T, N> row(out, rows[r], share.vectors);
    for_each<V>([&](int v) { row.write_if(share.inside(v), share.at[v], pack<T>(x[r][v])); });
  });
}

template <int R, int V>
__device__ __forceinline__ void write_quantized(E4M3, const QuantizedRows& out, const uint32_t (&rows)[R],
                                                const Share<V>& share, const Floats<kFp8Lanes> (&x)[R][V]) {
  float scales[R] = {}, squares[R] = {};  // squares of the scaled values, which cannot overflow
  for_each<R>([&](int r) { for_each<V>([&](int v) { scales[r] = fmaxf(scales[r], amax(x[r][v])); }); });
  row_reduce<2, Max>(scales);

  for_each<R>([&](int r) {
    scales[r] = fp8_scale(scales[r]);
    const float inverse = 1.0f / scales[r];
    uint2* values = static_cast<uint2*>(out.values) + uint64_t{rows[r]} * share.vectors;
    for_each<V>([&](int v) {
      if (!share.inside(v)) return;
      const Floats<kFp8Lanes> scaled = x[r][v] * inverse;
      values[share.at[v]] = pack_fp8(scaled);
      squares[r] += sum_of_squares(scaled);
    });
  });
  row_reduce<3, Plus>(squares);
  if (threadIdx.x > 0 || !share.inside(0)) return;
  for_each<R>([&](int r) {
    out.scales[rows[r]] = scales[r];
    out.norms[rows[r]] = sqrtf(squares[r]) * scales[r];
  });
}

// A `Vector` has floats, or is still packed.
template <int R, int V, class Vector>
__device__ __forceinline__ void write_quantized(int8_t, const QuantizedRows& out, const uint32_t (&rows)[R],
                                                const Share<V>& share, const Vector (&input)[R][V]) {
  Floats<8> x[R][V];
  float scales[R] = {};
  for_each<R>([&](int r) {
    for_each<V>([&](int v) {
      x[r][v] = hadamard(input[r][v]);
      // Past the end, a block is one vector over and over.
      if (share.inside(v)) scales[r] = fmaxf(scales[r], fmaxf(amax(x[r][v]), nan_to_infinity(x[r][v][0])));
    });
  });
  row_reduce<2, Max>(scales);

  for_each<R>([&](int r) {
    const float scale = int8_scale(scales[r] / kHadamardGain), inverse = 1.0f / (kHadamardGain * scale);
    uint2* values = static_cast<uint2*>(out.values) + uint64_t{rows[r]} * share.vectors;
    for_each<V>([&](int v) {
      const float* own = x[r][v].values;
      if (share.inside(v))
        values[share.at[v]] = {pack_four_int8(own, inverse), pack_four_int8(own + 4, inverse)};
    });
    if (threadIdx.x == 0 && share.inside(0)) out.scales[rows[r]] = scale;
  });
}

}  // namespace ltx::rowwise
