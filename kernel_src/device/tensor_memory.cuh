// What the tcgen05 kernels share: a block's tensor memory, and rings that products fill or empty.
#pragma once

#include "device/pipeline.cuh"
#include "device/reduce.cuh"
#include "ptx/cluster.cuh"
#include "ptx/tcgen05.cuh"

namespace ltx {

// All of the SM's. It lives in shared memory, and every thread of the kBlocks blocks makes both calls.
template <int kBlocks>
struct TensorMemory {
  uint32_t start;

  // Call it before release_next_grid(): a later kernel that took the memory would wait for this one.
  // It also orders the initialisation of barriers before their use.
  __device__ __forceinline__ uint32_t allocate() {
    if constexpr (kBlocks > 1) sync();  // the other block must have started
    if (is_first_warp()) ptx::allocate_columns<kBlocks>(ptx::shared_address(&start), ptx::kTensorColumns);
    sync();
    return start;
  }

  __device__ __forceinline__ void free() const {
    sync();
    if (is_first_warp()) ptx::free_columns<kBlocks>(start, ptx::kTensorColumns);
  }

 private:
  __device__ __forceinline__ static bool is_first_warp() { return threadIdx.x < kWarpSize; }

  __device__ __forceinline__ static void sync() {
    __syncwarp();
    ptx::fence_before_sync();
    __syncthreads();
    if constexpr (kBlocks > 1) ptx::sync_cluster();
    ptx::fence_after_sync();
  }
};

// Where this warp's lanes of tensor memory begin.
__device__ __forceinline__ uint32_t own_lanes() {
  return ptx::tensor_offset(threadIdx.x / kWarpSize % 4 * kWarpSize, 0);
}

// By the thread that has issued the products which read the stage.
template <int kBlocks, int kStages>
__device__ __forceinline__ void release_after_products(const Pipeline<kStages>& ring, Cursor<kStages> at) {
  ptx::arrive_after_products<kBlocks>(ptx::shared_address(&ring.empty[at.stage]));
}

// By a ring's producer, at its end: no release may be on its way to a block that has left.
template <int kStages>
__device__ __forceinline__ void drain(const Pipeline<kStages>& ring, Cursor<kStages> at) {
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage, at.advance()) ring.acquire(at);
}

}  // namespace ltx
