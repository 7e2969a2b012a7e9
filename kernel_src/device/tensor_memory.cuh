// What the tcgen05 kernels share: a block's tensor memory, and pipelines that MMAs fill or empty.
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

  // Call it before pdl_launch_dependents(): a later kernel that took the memory would wait for this one.
  // It also orders the initialisation of barriers before their use.
  __device__ __forceinline__ uint32_t allocate() {
    if constexpr (kBlocks > 1) sync();  // the other block must have started
    if (is_first_warp()) ptx::tmem_alloc<kBlocks>(ptx::shared_address(&start), ptx::kTmemColumns);
    sync();
    return start;
  }

  __device__ __forceinline__ void free() const {
    sync();
    if (is_first_warp()) ptx::tmem_dealloc<kBlocks>(start, ptx::kTmemColumns);
  }

 private:
  __device__ __forceinline__ static bool is_first_warp() { return threadIdx.x < kWarpSize; }

  __device__ __forceinline__ static void sync() {
    __syncwarp();
    ptx::tcgen05_fence_before_sync();
    __syncthreads();
    if constexpr (kBlocks > 1) ptx::cluster_sync();
    ptx::tcgen05_fence_after_sync();
  }
};

// Where this warp's lanes of tensor memory begin.
__device__ __forceinline__ uint32_t warp_tmem_offset() {
  return ptx::tmem_offset(threadIdx.x / kWarpSize % 4 * kWarpSize, 0);
}

// By the thread that has issued the MMAs which read the stage.
template <int kBlocks, int kStages>
__device__ __forceinline__ void release_after_mma(const Pipeline<kStages>& pipeline,
                                                  PipelineState<kStages> state) {
  ptx::tcgen05_commit<kBlocks>(ptx::shared_address(&pipeline.empty[state.stage]));
}

// By a pipeline's producer, at its end: no release may be on its way to a block that has left.
template <int kStages>
__device__ __forceinline__ void producer_tail(const Pipeline<kStages>& pipeline,
                                              PipelineState<kStages> state) {
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage, state.advance()) pipeline.producer_acquire(state);
}

}  // namespace ltx
