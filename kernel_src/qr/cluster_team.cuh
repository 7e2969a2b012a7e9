// A team of the blocks of a cluster, which the hardware runs together.
//
// In each exchange every block sends to every block, itself too, and waits for a known number of bytes.
// Exchanges alternate between two barriers. Nothing of exchange n + 2 can overtake n: its sender has had
// n + 1 from the receiver, which sent that only after it had waited for n.
#pragma once

#include "ptx/cluster.cuh"
#include "ptx/dsmem.cuh"
#include "ptx/mbarrier.cuh"
#include "qr/team.cuh"

namespace ltx::qr {

class ClusterTeam : public BlockTeam {
 public:
  __device__ __forceinline__ explicit ClusterTeam(int blocks) : blocks_(blocks), rank_(blockIdx.x % blocks) {
    if (threadIdx.x < 2) {
      ptx::mbarrier_init(ptx::shared_address(&inbox().barriers[threadIdx.x]), 1);
      ptx::fence_barrier_init();
    }
    // Absent blocks offer zeros for good.
    for (int from = blocks; from < kMaxClusterBlocks; ++from) {
      inbox().columns[threadIdx.x / (2 * kWidth)][from][threadIdx.x % (2 * kWidth)] = 0.0f;
    }
    __syncthreads();
    ptx::cluster_sync();
  }

  // clang-format off
  __device__ __forceinline__ static float* squares() { return reinterpret_cast<float*>(&inbox() + 1); }
  __device__ __forceinline__ int blocks() const { return blocks_; }
  __device__ __forceinline__ int rank() const { return rank_; }
  // No block leaves while what it sent is on its way.
  __device__ __forceinline__ void finish() const { ptx::cluster_sync(); }
  // clang-format on

  // At most one block has the pivot row.
  template <class Op>
  __device__ __forceinline__ Column reduce_columns(const float (&values)[4], bool has_pivot_row) {
    const Column own = BlockTeam::reduce_columns<Op>(values, has_pivot_row);
    const float2 offer{own.total, has_pivot_row ? own.pivot : 0.0f};
    float2* offers = reinterpret_cast<float2*>(inbox().columns[exchange_ % 2]) + lane();
#pragma unroll
    for (int pass = 0; pass < kMaxClusterBlocks / kWarps; ++pass) {
      const int to = pass * kWarps + warp();
      if (to < blocks_) send(to, offers[rank_ * kWidth], offer);
    }
    receive(blocks_ * kWidth * sizeof(float2));

    float2 sums[kMaxClusterBlocks];
#pragma unroll
    for (int from = 0; from < kMaxClusterBlocks; ++from) sums[from] = offers[from * kWidth];
#pragma unroll
    for (int from = kMaxClusterBlocks - 1; from > 0; --from) {  // a binomial tree
      float2& parent = sums[from & (from - 1)];
      parent = {Op{}(parent.x, sums[from].x), parent.y + sums[from].y};
    }
    return {sums[0].x, sums[0].y};
  }

  // Block r adds up the chunks r, r + blocks and so on, and hands the sums to all.
  __device__ __forceinline__ float* sum_blocks(const Share& share) {
    constexpr unsigned kCount = kSquare / 4;
    const unsigned blocks = blocks_, most = ceil_div(kCount, blocks), own = ceil_div(kCount - rank_, blocks);
    float4* shares = chunks_of(inbox().shares);
#pragma unroll
    for (int nth = 0; nth < 2; ++nth) {
      const unsigned index = Share::index(nth);
      send(index % blocks, shares[rank_ * most + index / blocks], share.chunks[nth]);
    }
    receive(blocks * own * sizeof(float4));

    if (threadIdx.x < own) {
      float4 sum = shares[threadIdx.x];
#pragma unroll 1
      for (int from = 1; from < blocks_; ++from) sum = plus(sum, shares[from * most + threadIdx.x]);
#pragma unroll 1
      for (int to = 0; to < blocks_; ++to) {
        send(to, chunks_of(inbox().sum)[threadIdx.x * blocks + rank_], sum);
      }
    }
    receive(kCount * sizeof(float4));
    return inbox().sum;
  }

 private:
  __device__ __forceinline__ static ClusterMemory& inbox() {
    return *reinterpret_cast<ClusterMemory*>(&memory() + 1);
  }

  __device__ __forceinline__ uint32_t barrier() const {
    return ptx::shared_address(&inbox().barriers[exchange_ % 2]);
  }

  template <class T>
  __device__ __forceinline__ void send(int rank, const T& place, T value) const {
    ptx::st_async(ptx::mapa(ptx::shared_address(&place), rank), value, ptx::mapa(barrier(), rank));
  }

  __device__ __forceinline__ void receive(uint32_t bytes) {
    if (threadIdx.x == 0) ptx::mbarrier_arrive_expect_tx(barrier(), bytes);
    ptx::mbarrier_wait_cluster(barrier(), exchange_ / 2 % 2);
    __syncwarp();
    ++exchange_;
  }

  int blocks_, rank_;
  unsigned exchange_ = 0;
};

}  // namespace ltx::qr
