#pragma once

namespace ltx {

constexpr int kWarpSize = 32;
constexpr unsigned kFullWarp = 0xffffffffu;

struct Plus {
  __device__ __forceinline__ float operator()(float a, float b) const { return a + b; }
};

struct Max {
  __device__ __forceinline__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Over each aligned group of `lanes` lanes, a power of two. Every lane gets the result.
template <class Op>
__device__ __forceinline__ float warp_reduce(float value, int lanes = kWarpSize) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    if (distance < lanes) value = Op{}(value, __shfl_xor_sync(kFullWarp, value, distance));
  }
  return value;
}

__device__ __forceinline__ float warp_sum(float value, int lanes = kWarpSize) {
  return warp_reduce<Plus>(value, lanes);
}

__device__ __forceinline__ float warp_max(float value, int lanes = kWarpSize) {
  return warp_reduce<Max>(value, lanes);
}

// Each of `values` over the threads that share a threadIdx.y, in an order that depends on blockDim.x alone;
// zero must be Op's identity. blockDim.x is a power of two or a multiple of 32. Each reduction of
// a kernel takes its own `kSlot`, which spares the barrier that would guard the reuse of the partial results.
template <int kSlot, class Op, int N>
__device__ __forceinline__ void row_reduce(float (&values)[N]) {
  const Op op{};
  __shared__ float4 partials[N][16];  // a row's warps in groups of four, padded with zeros

  if (blockDim.x <= kWarpSize) {
#pragma unroll
    for (float& value : values) value = warp_reduce<Op>(value, blockDim.x);
    return;
  }
#pragma unroll
  for (float& value : values) value = warp_reduce<Op>(value);

  const unsigned warps = blockDim.x / kWarpSize;
  const unsigned groups = (warps + 3) / 4;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    float* row_partials = reinterpret_cast<float*>(partials[i] + threadIdx.y * groups);
    if (threadIdx.x % kWarpSize == 0) row_partials[threadIdx.x / kWarpSize] = values[i];
    if (threadIdx.x >= warps && threadIdx.x < 4 * groups) row_partials[threadIdx.x] = 0.0f;
    values[i] = 0.0f;
  }
  __syncthreads();

  unsigned group = 0;
#pragma unroll 1
  do {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float4 four = partials[i][threadIdx.y * groups + group];
      values[i] = op(values[i], op(op(four.x, four.y), op(four.z, four.w)));
    }
  } while (++group < groups);
}

template <int kSlot, class Op>
__device__ __forceinline__ float row_reduce(float value) {
  float values[] = {value};
  row_reduce<kSlot, Op>(values);
  return values[0];
}

template <int kSlot>
__device__ __forceinline__ float row_sum(float value) {
  return row_reduce<kSlot, Plus>(value);
}

}  // namespace ltx
