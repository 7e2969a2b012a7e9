#pragma once

namespace ltx {

constexpr int kWarpSize = 32;
constexpr unsigned kFullWarp = 0xffffffffu;

struct Plus {
  __device__ __forceinline__ float operator()(float a, float b) const { return a + b; }
};

struct Larger {
  __device__ __forceinline__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Over each aligned group of `lanes` lanes, a power of two. Every lane gets the result.
template <class Join>
__device__ __forceinline__ float warp_reduce(float value, int lanes = kWarpSize) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    if (distance < lanes) value = Join{}(value, __shfl_xor_sync(kFullWarp, value, distance));
  }
  return value;
}

__device__ __forceinline__ float warp_sum(float value, int lanes = kWarpSize) {
  return warp_reduce<Plus>(value, lanes);
}

__device__ __forceinline__ float warp_max(float value, int lanes = kWarpSize) {
  return warp_reduce<Larger>(value, lanes);
}

// Over the threads that share a threadIdx.y, in an order that depends on blockDim.x alone; joining with zero
// must change nothing. blockDim.x is a power of two or a multiple of 32. Each reduction of a kernel takes
// its own `kSlot`, which spares the barrier that would guard the reuse of the partial results.
template <int kSlot, class Join>
__device__ __forceinline__ float row_reduce(float value) {
  const Join join{};
  __shared__ float4 partials[16];  // a row's warps in groups of four, padded with zeros

  if (blockDim.x <= kWarpSize) return warp_reduce<Join>(value, blockDim.x);
  value = warp_reduce<Join>(value);

  const unsigned warps = blockDim.x / kWarpSize;
  const unsigned groups = (warps + 3) / 4;
  float4* row_groups = partials + threadIdx.y * groups;
  float* row_partials = reinterpret_cast<float*>(row_groups);
  if (threadIdx.x % kWarpSize == 0) row_partials[threadIdx.x / kWarpSize] = value;
  if (threadIdx.x >= warps && threadIdx.x < 4 * groups) row_partials[threadIdx.x] = 0.0f;
  __syncthreads();

  float total = 0.0f;
  unsigned group = 0;
#pragma unroll 1
  do {
    const float4 four = row_groups[group];
    total = join(total, join(join(four.x, four.y), join(four.z, four.w)));
  } while (++group < groups);
  return total;
}

template <int kSlot>
__device__ __forceinline__ float row_sum(float value) {
  return row_reduce<kSlot, Plus>(value);
}

}  // namespace ltx
