// From the blocks' partial sums to the parameters' gradients, in a fixed order.
#include <algorithm>

#include "rowwise/rows.cuh"

namespace ltx::rowwise {
namespace {

constexpr int kColumns = 32;  // of a block: one cache line of each partial sum
constexpr int kShares = 32;   // threads that split a column's partial sums
constexpr int kLoadsInFlight = 6;

struct Job {
  const float* partials;
  uint32_t groups, count;  // `count` partial sums for each group
  void* out;
  Dtype dtype;
};

struct Jobs {
  Job items[2 * kParamGrads];
  uint32_t width;
  Divisor<uint32_t> tiles;
};

__device__ __forceinline__ void store_float(Dtype dtype, void* data, uint64_t at, float value) {
  switch (dtype) {
    case Dtype::kFloat16: static_cast<__half*>(data)[at] = static_cast<__half>(value); break;
    case Dtype::kBFloat16: static_cast<__nv_bfloat16*>(data)[at] = static_cast<__nv_bfloat16>(value); break;
    default: static_cast<float*>(data)[at] = value;
  }
}

__global__ __launch_bounds__(kColumns / 4 * kShares) void add_partials(const __grid_constant__ Jobs jobs) {
  __shared__ Packed<float, 4> shares[kShares][kColumns / 4];

  const Job& job = jobs.items[blockIdx.y];
  const auto [group, tile] = divide(blockIdx.x, jobs.tiles);
  pdl_launch_and_wait();
  if (group >= job.groups) return;

  const uint32_t column = min(tile * kColumns + 4 * threadIdx.x, jobs.width - 4);
  const float* partials = job.partials + uint64_t{group} * job.count * jobs.width + column;
  Floats<4> share = {};
#pragma unroll 1
  for (uint32_t first = threadIdx.y; first < job.count; first += kLoadsInFlight * kShares) {
    Packed<float, 4> loaded[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const uint32_t partial = first + i * kShares;
      if (partial < job.count) loaded[i] = load<float, 4>(partials + uint64_t{partial} * jobs.width);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) share = share + loaded[i].floats();
  }
  shares[threadIdx.y][threadIdx.x] = pack<float>(share);
  __syncthreads();

  const uint32_t own = threadIdx.y * blockDim.x + threadIdx.x;
  if (own >= kColumns || tile * kColumns + own >= jobs.width) return;
  float total = 0.0f;
#pragma unroll
  for (int i = 0; i < kShares; ++i) total += shares[i][own / 4].words[own % 4];
  store_float(job.dtype, job.out, uint64_t{group} * jobs.width + tile * kColumns + own, total);
}

}  // namespace

Status reduce_grads(const Reductions& reductions, const NormBackwardPlan& plan, int64_t width,
                    const float* workspace, Stream stream) {
  const int64_t tiles = ceil_div(width, kColumns);
  Jobs jobs{{}, static_cast<uint32_t>(width), Divisor<uint32_t>(tiles)};
  std::transform(reductions.begin(), reductions.end(), jobs.items, [&](const Reduction& each) {
    return Job{workspace + plan.grad_offsets[each.param], static_cast<uint32_t>(each.groups),
               static_cast<uint32_t>(plan.groups / each.groups * plan.chunks), each.out, each.dtype};
  });
  const LaunchShape shape{dim3(plan.groups * tiles, reductions.count), dim3(kColumns / 4, kShares)};
  return launch<add_partials>(shape, stream, jobs);
}

}  // namespace ltx::rowwise
