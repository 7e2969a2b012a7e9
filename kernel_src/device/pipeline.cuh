// A circular buffer of shared-memory stages between a TMA producer and consumer warps.
#pragma once

#include "ptx/mbarrier.cuh"
#include "ptx/shared.cuh"

namespace ltx {

// Where one role is in a pipeline. Every role keeps its own.
template <int kStages>
struct PipelineState {
  uint32_t stage = 0;
  uint32_t phase = 0;

  __device__ __forceinline__ void advance() {
    if (++stage == kStages) stage = 0, phase ^= 1;
  }

  __device__ __forceinline__ void advance(uint32_t steps) {
    stage += steps;
    phase ^= stage / kStages % 2;
    stage %= kStages;
  }
};

// The stages' barriers. It lives in shared memory.
template <int kStages>
struct Pipeline {
  using State = PipelineState<kStages>;

  uint64_t full[kStages];
  uint64_t empty[kStages];

  __device__ __forceinline__ void init(int producers, int consumers) {
    for (int stage = 0; stage < kStages; ++stage) {
      ptx::mbarrier_init(ptx::shared_address(&full[stage]), producers);
      ptx::mbarrier_init(ptx::shared_address(&empty[stage]), consumers);
    }
  }

  // Waits until the stage is free, and returns the barrier that its contents must arrive on.
  __device__ __forceinline__ uint32_t producer_acquire(State state) const {
    ptx::mbarrier_wait(ptx::shared_address(&empty[state.stage]), state.phase ^ 1);
    return ptx::shared_address(&full[state.stage]);
  }

  __device__ __forceinline__ void consumer_wait(State state) const {
    ptx::mbarrier_wait(ptx::shared_address(&full[state.stage]), state.phase);
  }

  // Called by a whole warp once its MMAs have read the stage. If its lanes read the stage
  // themselves, each of them counts as a consumer.
  __device__ __forceinline__ void consumer_release(State state, bool every_lane = false) const {
    ptx::mbarrier_arrive(ptx::shared_address(&empty[state.stage]), every_lane || threadIdx.x % 32 == 0);
  }
};

}  // namespace ltx
