// Neighbourhood attention on Hopper. One thread fetches boxes of queries, keys and values by TMA. Each of
// three consumer warpgroups has 64 queries, and runs its softmax under the others' MMAs.
#include "attention/launchers.h"
#include "attention/neighborhood/tiles.cuh"
#include "device/pipeline.cuh"
#include "device/swizzled_shared.cuh"
#include "device/swizzled_tile.cuh"
#include "host/tensor_map.cuh"
#include "ptx/pdl.cuh"

namespace ltx::attention {
namespace {

constexpr int D = kNeighborhoodHeadDim;
constexpr int kWarpgroups = 3, kBlockM = 64 * kWarpgroups, kThreads = ptx::kWarpgroupSize * (kWarpgroups + 1);
constexpr int kProducerRegisters = 32, kConsumerRegisters = 160;
// The warpgroups start and end at different frames, and so need room to drift apart.
constexpr int kStages = 6, kQueryStages = 2;

struct BoxMaps {
  CUtensorMap q, k, v;
};

struct Shared {
  struct Stage {
    SwizzledTile<kTileKeys, D> k, v;
  } stages[kStages];
  SwizzledTile<kBlockM, D> q[kQueryStages];
  Pipeline<kStages> pipeline;
  Pipeline<kQueryStages> q_pipeline;
};

struct Block {
  const NeighborhoodParams& p;
  const NeighborhoodScheduler& scheduler;
  Shared& shared;
  PipelineState<kStages> state;
  PipelineState<kQueryStages> q_state;

  // The samples' frames are one dimension.
  __device__ __forceinline__ int4 box_at(const NeighborhoodWork& work, Point first) const {
    return {work.head * D, first.w, first.h, work.sample * p.grid.t + first.t};
  }

  // One thread.
  __device__ __forceinline__ void produce(const BoxMaps& maps) {
    for (uint32_t index = blockIdx.x; index < scheduler.tiles(); index += gridDim.x, q_state.advance()) {
      const NeighborhoodWork work = scheduler.work(p, index);
      const uint32_t q_full = shared.q_pipeline.producer_acquire(q_state);
      ptx::mbarrier_arrive_expect_tx(q_full, sizeof(shared.q[0]));
      ptx::tma_load(shared.q[q_state.stage].address(), maps.q, box_at(work, work.first_query), q_full);
      Point keys = work.first_key;
#pragma unroll 1
      for (int left = work.key_tiles(p, 0, kBlockM).end; left > 0;
           --left, work.advance(keys), state.advance()) {
        const int4 box = box_at(work, keys);
        const uint32_t full = shared.pipeline.producer_acquire(state);
        ptx::mbarrier_arrive_expect_tx(full, sizeof(Shared::Stage));
        ptx::tma_load(shared.stages[state.stage].k.address(), maps.k, box, full);
        ptx::tma_load(shared.stages[state.stage].v.address(), maps.v, box, full);
      }
    }
  }

  __device__ __forceinline__ void skip(int tiles) {
#pragma unroll 1
    for (; tiles > 0; --tiles, state.advance()) {
      shared.pipeline.consumer_wait(state);
      __syncwarp();  // or a slow lane could miss the phase
      shared.pipeline.consumer_release(state);
    }
  }

  template <class T>
  __device__ __forceinline__ void attend(const NeighborhoodWork& work, int warp) {
    NeighborhoodRows<T, true> rows(p, work, warp);
    const Range tiles = work.key_tiles(p, warp / 4 * 64, 64);
    const auto q =
        ptx::WgmmaDescriptor::at(shared.q[q_state.stage].address() + warp / 4 * 64 * ptx::kSwizzleBytes);
    shared.q_pipeline.consumer_wait(q_state);
    skip(tiles.begin);
    Point keys = work.first_key;
    keys.t = box_start(p, work.query(warp / 4 * 64)).t;
#pragma unroll 1
    for (int tile = tiles.begin; tile < tiles.end; ++tile, work.advance(keys), state.advance()) {
      const Shared::Stage& stage = shared.stages[state.stage];
      const auto k = ptx::WgmmaDescriptor::at(stage.k.address());
      const auto v = ptx::WgmmaDescriptor::at(stage.v.address(), stage.v.kSlabBytes);
      float scores[kTileKeys / 2];
      shared.pipeline.consumer_wait(state);
      ptx::wgmma_fence();
#pragma unroll
      for (int step = 0; step < D / 16; ++step)
        ptx::wgmma<T>(scores, q + stage.k.step_bytes(step), k + stage.k.step_bytes(step), step > 0);
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>();
      ptx::fence_operand(scores);

      uint32_t probs[kTileKeys / 4];
      if (tile >= rows.tiles.begin && tile < rows.tiles.end) {
        rows.step(scores, tile, keys, probs);
      } else {
#pragma unroll
        for (uint32_t& pair : probs) pair = 0;
      }
      ptx::fence_operand(rows.out[0]);
      ptx::fence_operand(probs);
      ptx::wgmma_fence();
#pragma unroll
      for (int step = 0; step < kTileKeys / 16; ++step)
        ptx::wgmma<T, true>(rows.out[0], probs + 4 * step, v + 16 * step * ptx::kSwizzleBytes, true);
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>();
      ptx::fence_operand(rows.out[0]);
      shared.pipeline.consumer_release(state);
    }
    __syncwarp();
    shared.q_pipeline.consumer_release(q_state);
    q_state.advance();
    rows.store(work, warp);
    skip(work.key_tiles(p, 0, kBlockM).end - tiles.end);
  }
};

template <class T>
__global__ __launch_bounds__(kThreads, 1) void wgmma_neighborhood(
    const __grid_constant__ NeighborhoodParams p, const __grid_constant__ BoxMaps maps,
    const __grid_constant__ NeighborhoodScheduler scheduler) {
  Block block{p, scheduler, swizzled_shared<Shared>()};
  const int warp =
      __shfl_sync(kFullWarp, threadIdx.x / kWarpSize, 0);  // tells the compiler that it is uniform
  if (threadIdx.x == 0) {
    block.shared.pipeline.init(1, 4 * kWarpgroups);
    block.shared.q_pipeline.init(1, 4 * kWarpgroups);
    ptx::fence_proxy_async();
  }
  __syncthreads();
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();

  if (warp < 4) {
    ptx::setmaxnreg_dec<kProducerRegisters>();
    if (threadIdx.x == 0) block.produce(maps);
  } else {
    ptx::setmaxnreg_inc<kConsumerRegisters>();
    for (uint32_t index = blockIdx.x; index < scheduler.tiles(); index += gridDim.x)
      block.attend<T>(scheduler.work(p, index), warp - 4);
  }
}

}  // namespace

Status launch_sm90_neighborhood(const NeighborhoodParams& p, const DeviceFacts& device, Stream stream) {
  const int64_t width = int64_t{p.heads} * D;
  const auto map = [&](CUtensorMap* to, const Heads& from, Box box) {
    const MappedTensor tensor{from.data,
                              {width, p.grid.w, p.grid.h, int64_t{p.batch} * p.grid.t},
                              {width, width * p.grid.w, width * p.grid.w * p.grid.h}};
    return make_tensor_map(to, tensor, box);
  };
  BoxMaps maps;
  Status status = map(&maps.q, p.q, {kQueryW, kQueryH, kBlockM / kFrameQueries});
  if (status.ok()) status = map(&maps.k, p.k, {kKeyW, kKeyH});
  if (status.ok()) status = map(&maps.v, p.v, {kKeyW, kKeyH});
  if (!status.ok()) return status;
  const NeighborhoodScheduler scheduler(p, kBlockM / kFrameQueries);
  const LaunchShape shape{dim3(std::min<uint32_t>(scheduler.tiles(), device.multiprocessors)), dim3(kThreads),
                          sizeof(Shared)};
  return dispatch_half_dtype(p.dtype, [&](auto element) {
    return launch<wgmma_neighborhood<decltype(element)>>(shape, stream, p, maps, scheduler);
  });
}

}  // namespace ltx::attention
