// A ring of shared-memory stages between a TMA producer and consumer warps.
#pragma once

#include "ptx/mbarrier.cuh"
#include "ptx/shared.cuh"

namespace ltx {

// Where one role is in a ring. Every role keeps its own.
template <int kStages>
struct Cursor {
  uint32_t stage = 0;
  uint32_t parity = 0;

  __device__ __forceinline__ void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }

  __device__ __forceinline__ void advance(uint32_t steps) {
    stage += steps;
    parity ^= stage / kStages % 2;
    stage %= kStages;
  }
};

// The ring's barriers. It lives in shared memory.
template <int kStages>
struct Pipeline {
  using At = Cursor<kStages>;

  uint64_t full[kStages];
  uint64_t empty[kStages];

  __device__ __forceinline__ void init(int producers, int consumers) {
    for (int stage = 0; stage < kStages; ++stage) {
      ptx::init_barrier(ptx::shared_address(&full[stage]), producers);
      ptx::init_barrier(ptx::shared_address(&empty[stage]), consumers);
    }
  }

  // Waits until the stage is free, and returns the barrier that its contents must arrive on.
  __device__ __forceinline__ uint32_t acquire(At at) const {
    ptx::wait(ptx::shared_address(&empty[at.stage]), at.parity ^ 1);
    return ptx::shared_address(&full[at.stage]);
  }

  __device__ __forceinline__ void wait_until_full(At at) const {
    ptx::wait(ptx::shared_address(&full[at.stage]), at.parity);
  }

  // Called by a whole warp once its products have read the stage. If its lanes read the stage
  // themselves, each of them counts as a consumer.
  __device__ __forceinline__ void release(At at, bool every_lane = false) const {
    ptx::arrive(ptx::shared_address(&empty[at.stage]), every_lane || threadIdx.x % 32 == 0);
  }
};

}  // namespace ltx
