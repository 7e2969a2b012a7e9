#pragma once

namespace ltx {

constexpr int kWarpSize = 32;
constexpr unsigned kFullWarp = 0xffffffffu;

// Sum over each aligned group of `lanes` lanes, a power of two. Every lane gets it.
__device__ __forceinline__ float warp_sum(float value, int lanes = kWarpSize) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    if (distance < lanes) value += __shfl_xor_sync(kFullWarp, value, distance);
  }
  return value;
}

__device__ __forceinline__ float warp_max(float value, int lanes = kWarpSize) {
#pragma unroll
  for (int distance = lanes / 2; distance > 0; distance /= 2)
    value = fmaxf(value, __shfl_xor_sync(kFullWarp, value, distance));
  return value;
}

// Sum over the threads that share a threadIdx.y, in an order that depends on blockDim.x alone.
// blockDim.x is a power of two or a multiple of 32. Each sum of a kernel takes its own `kSlot`,
// which spares the barrier that would guard the reuse of the partial sums.
template <int kSlot>
__device__ __forceinline__ float row_sum(float value) {
  __shared__ float4 partials[16];  // a row's warps in groups of four, padded with zeros

  if (blockDim.x <= kWarpSize) return warp_sum(value, blockDim.x);
  value = warp_sum(value);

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
    total += (four.x + four.y) + (four.z + four.w);
  } while (++group < groups);
  return total;
}

}  // namespace ltx
