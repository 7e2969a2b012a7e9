// Neighbourhood attention with no tensor cores: fp32, and bf16 on sm_75. Neighbouring queries share their
// keys through L1.
#include "attention/launchers.h"
#include "attention/neighborhood/tiles.cuh"
#include "host/launch.cuh"
#include "ptx/pdl.cuh"

namespace ltx::attention {
namespace {

constexpr int kColumns = 8, kLanes = kNeighborhoodHeadDim / kColumns;  // of a thread, and of a query

template <class T>
__global__ __launch_bounds__(kFrameQueries* kLanes) void simt_neighborhood(
    const __grid_constant__ NeighborhoodParams p, const __grid_constant__ NeighborhoodScheduler scheduler) {
  const NeighborhoodWork work = scheduler.work(p, blockIdx.x);
  const int column = threadIdx.x % kLanes * kColumns;
  const auto read = [&](const Heads& from, Point at) {
    return load<T, kColumns>(head_start<T>(from, work.sample, token_at(p, at), work.head) + column).floats();
  };
  const Point own = work.query(threadIdx.x / kLanes), start = box_start(p, own);
  ptx::pdl_wait();

  const Floats<kColumns> query = read(p.q, nearest_in_grid(p, own));
  Floats<kColumns> out{};
  float row_max = -FLT_MAX, row_sum = 0.0f;
  for (int t = start.t; t < start.t + p.box.t; ++t) {
    for (int h = start.h; h < start.h + p.box.h; ++h) {
      float scores[kMaxBoxWidth], new_max = row_max;
#pragma unroll
      for (int w = 0; w < kMaxBoxWidth; ++w) {
        if (w >= p.box.w) break;
        scores[w] = __fmul_rn(warp_sum(sum(query * read(p.k, {t, h, start.w + w})), kLanes), p.scale.usual);
        new_max = fmaxf(new_max, scores[w]);
      }
      const float rescale = exp2f(row_max - new_max);
      out = out * rescale, row_sum *= rescale, row_max = new_max;
#pragma unroll
      for (int w = 0; w < kMaxBoxWidth; ++w) {
        if (w >= p.box.w) break;
        const float prob = exp2f(scores[w] - row_max);
        out = out + read(p.v, {t, h, start.w + w}) * prob, row_sum += prob;
      }
    }
  }
  if (own.h >= p.grid.h || own.w >= p.grid.w) return;
  store(static_cast<T*>(p.out) +
            output_row(p, work.sample, token_at(p, own), work.head) * kNeighborhoodHeadDim + column,
        pack<T>(out * inverse_or_zero(row_sum)));
}

}  // namespace

Status launch_simt_neighborhood(const NeighborhoodParams& p, const DeviceFacts&, Stream stream) {
  const NeighborhoodScheduler scheduler(p, 1);
  return dispatch_dtype(p.dtype, [&](auto element) {
    return launch<simt_neighborhood<decltype(element)>>(
        {dim3(scheduler.tiles()), dim3(kFrameQueries * kLanes)}, stream, p, scheduler);
  });
}

}  // namespace ltx::attention
