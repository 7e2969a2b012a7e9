// A block's running sums of the terms, column by column.
#pragma once

#include "rowwise/slice.cuh"

namespace ltx::rowwise {

template <Form kForm, int N, int V>
struct TermSums {
  Floats<N> totals[kTerms][V] = {};  // those that the form lacks take no registers

  template <Term kTerm>
  __device__ __forceinline__ void add(int v, const Floats<N>& values) {
    if constexpr (has_term(kForm, kTerm)) totals[kTerm][v] = totals[kTerm][v] + values;
  }

  template <Term kTerm>
  __device__ __forceinline__ void add_product(int v, const Floats<N>& a, const Floats<N>& b) {
    if constexpr (has_term(kForm, kTerm)) totals[kTerm][v] = fma(a, b, totals[kTerm][v]);
  }

  // By the whole block, which writes row blockIdx.x of each array that is not null.
  __device__ __forceinline__ void write(float* const (&partials)[kTerms], uint32_t width) const {
#pragma unroll
    for (int term = 0; term < kTerms; ++term) {
      if (has_term(kForm, static_cast<Term>(term)) && partials[term] != nullptr) {
        write_term(totals[term], partials[term] + uint64_t{blockIdx.x} * width, width);
      }
    }
  }

 private:
  static __device__ __forceinline__ void spread(const Floats<N> (&own)[V], float* row, uint32_t width) {
    for_each<V>([&](int v) {
      const uint32_t column = (threadIdx.x + v * blockDim.x) * N;
      if (column < width) *reinterpret_cast<Packed<float, N>*>(row + column) = pack<float>(own[v]);
    });
  }

  static __device__ __forceinline__ void write_term(const Floats<N> (&own)[V], float* out, uint32_t width) {
    __shared__ float4 staged[kSharedBlockThreads * V * N / 4];
    if (blockDim.y == 1) return spread(own, out, width);

    __syncthreads();  // the term before has been read
    spread(own, reinterpret_cast<float*>(staged) + threadIdx.y * width, width);
    __syncthreads();
#pragma unroll 1
    for (uint32_t at = threadIdx.y * blockDim.x + threadIdx.x; at < width / 4;
         at += blockDim.x * blockDim.y) {
      Floats<4> total = {};
#pragma unroll 2
      for (uint32_t y = 0; y < blockDim.y; ++y)
        total = total + load<float, 4>(staged + y * (width / 4) + at).floats();
      store(out + 4 * at, pack<float>(total));
    }
  }
};

}  // namespace ltx::rowwise
