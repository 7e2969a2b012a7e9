// The blocks of a cluster split a sum, and then share out the accumulators' fragments: each block sends its
// own to their owner, which adds them in a fixed order. There is no workspace, and no atomic.
#pragma once

#include "device/reduce.cuh"
#include "device/vector.cuh"
#include "host/integer.h"
#include "ptx/dsmem.cuh"
#include "ptx/mbarrier.cuh"
#include "ptx/shared.cuh"

namespace ltx {

// A block's run of fragments. A thread has four accumulators in each.
struct FragmentShare {
  uint32_t split, splits;
  int used;                           // the fragments that lie inside the output
  int most = ceil_div(used, splits);  // that a block owns
  int first = most * split;
  int count = min(max(used - first, 0), most);
};

// In shared memory.
template <int kFragments, int kThreads, int kMaxSplits>
struct SplitInbox {
  float4 sums[kFragments + kMaxSplits - 1][kThreads];  // [own fragment][split]

  // By the first kThreads of every block, once every inbox is free. `full` is a barrier with one arrival.
  __device__ __forceinline__ void exchange(const float* acc, const FragmentShare& share, uint32_t full) {
    if (threadIdx.x == 0) ptx::mbarrier_arrive_expect_tx(full, share.count * share.splits * sizeof(sums[0]));
    int owner = 0, nth = 0;
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      if (fragment >= share.used) break;
      const float* own = acc + 4 * fragment;
      const uint32_t place = ptx::shared_address(&sums[nth * share.splits + share.split][threadIdx.x]);
      ptx::st_async(ptx::mapa(place, owner), float4{own[0], own[1], own[2], own[3]}, ptx::mapa(full, owner));
      if (++nth == share.most) nth = 0, ++owner;
    }
    ptx::mbarrier_wait_cluster(full, 0);
  }

  // Of the block's nth fragment.
  __device__ __forceinline__ Floats<4> total(int nth, uint32_t splits) const {
    Floats<4> result{};
#pragma unroll
    for (int each = 0; each < kMaxSplits; ++each) {
      if (each < splits) result = result + load<float, 4>(&sums[nth * splits + each][threadIdx.x]).floats();
    }
    return result;
  }
};

}  // namespace ltx
