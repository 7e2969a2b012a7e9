// A block's accumulators of the parameter gradients, column by column.
#pragma once

#include "rowwise/slice.cuh"

namespace ltx::rowwise {

template <NormVariant kVariant, int N, int V>
struct GradAccumulator {
  Floats<N> totals[kParamGrads][V] = {};  // those that the variant lacks take no registers

  template <ParamGrad kParam>
  __device__ __forceinline__ void add(int v, const Floats<N>& values) {
    if constexpr (has_grad(kVariant, kParam)) totals[kParam][v] = totals[kParam][v] + values;
  }

  template <ParamGrad kParam>
  __device__ __forceinline__ void add_product(int v, const Floats<N>& a, const Floats<N>& b) {
    if constexpr (has_grad(kVariant, kParam)) totals[kParam][v] = fma(a, b, totals[kParam][v]);
  }

  // By the whole block, which writes row blockIdx.x of each array that is not null.
  __device__ __forceinline__ void write(float* const (&partials)[kParamGrads], uint32_t width) const {
#pragma unroll
    for (int param = 0; param < kParamGrads; ++param) {
      if (has_grad(kVariant, static_cast<ParamGrad>(param)) && partials[param] != nullptr) {
        write_grad(totals[param], partials[param] + uint64_t{blockIdx.x} * width, width);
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

  static __device__ __forceinline__ void write_grad(const Floats<N> (&own)[V], float* out, uint32_t width) {
    __shared__ float4 staged[kSharedBlockThreads * V * N / 4];
    if (blockDim.y == 1) return spread(own, out, width);

    __syncthreads();  // the gradient before has been read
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
