// Factors a panel of any height where it lies, with a launch for each column: the end of a launch is the one
// barrier over many blocks that cannot deadlock. Each launch applies a reflector and sums for the next.
#include "device/reduce.cuh"
#include "host/launch.cuh"
#include "ptx/pdl.cuh"
#include "qr/launchers.h"
#include "qr/reflector.cuh"

namespace ltx::qr {
namespace {

constexpr int kTallWarps = 8, kRowsAtOnce = 8;
// The steps before that of column 0.
constexpr int kMeasure = -2, kScale = -1;

// A lane takes a column, and a warp takes rows.
template <class Op>
__device__ __forceinline__ float reduce_warps(float value, float (&partials)[kTallWarps][kWidth]) {
  partials[threadIdx.y][threadIdx.x] = value;
  __syncthreads();
  float total = 0.0f;
#pragma unroll
  for (int warp = 0; warp < kTallWarps; ++warp) total = Op{}(total, partials[warp][threadIdx.x]);
  return total;
}

template <class Op>
__device__ __forceinline__ float reduce_parts(const float* sums, int parts,
                                              float (&partials)[kTallWarps][kWidth]) {
  float total = 0.0f;
#pragma unroll 8
  for (int part = threadIdx.y; part < parts; part += kTallWarps) total = Op{}(total, sums[part * kWidth]);
  return reduce_warps<Op>(total, partials);
}

// Column j of T, from `weight` = -tau_j V^T v_j. A lane reads only what it wrote in earlier launches.
__device__ __forceinline__ void extend_triangle(const Matrices& triangle, int j, float weight, float tau) {
  const int lane = threadIdx.x;
  const bool inside = lane < triangle.columns;
  float sum = 0.0f;
#pragma unroll
  for (int earlier = 0; earlier < kWidth; ++earlier) {
    const float term = __shfl_sync(kFullWarp, weight, earlier);
    if (earlier < j && inside) sum = fmaf(*triangle.at(earlier, lane), term, sum);
  }
  if (inside) *triangle.at(j, lane) = lane == j ? tau : sum;
}

__global__ __launch_bounds__(kTallWarps* kWidth) void tall_panel_kernel(const Params p, int corner, int parts,
                                                                        int j) {
  __shared__ float partials[2][kTallWarps][kWidth];
  const int lane = threadIdx.x, part = blockIdx.x % parts, matrix = blockIdx.x / parts;
  const Matrices panel = p.packed[matrix].from(corner, corner);
  const bool inside = lane < panel.columns, leads = part == 0 && threadIdx.y == 0;
  // Each buffer is a pivot row and then the sums. The step before wrote one, and this step writes the other.
  float* largest = p.scratch[matrix].at(0, lane);
  float* next = largest + kWidth * (1 + (j & 1) * (1 + parts));
  const float* last = largest + kWidth * (1 + (~j & 1) * (1 + parts));
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();

  Reflector h;
  float weight = 0.0f, magnitude = 0.0f;
  if (j == kScale) {
    magnitude = reduce_parts<Max>(last + kWidth, parts, partials[0]);
    if (leads) *largest = magnitude;
  } else if (j >= 0) {
    magnitude = *largest;
    const float pivot = *last, total = reduce_parts<Plus>(last + kWidth, parts, partials[0]);
    h = make_reflector(__shfl_sync(kFullWarp, pivot, j), __shfl_sync(kFullWarp, total, j));
    weight = -h.tau * fmaf(h.scale, total, pivot);
    if (leads && lane == 0 && p.tau.data) *p.tau[matrix].at(0, corner + j) = h.tau;
    if (leads && corner < p.triangles.rows) {
      extend_triangle(p.triangles[matrix].from(corner, 0), j, weight, h.tau);
    }
  }
  const ColumnScale scale(magnitude);

  float sum = 0.0f;
#pragma unroll 1
  for (int first = (part * kTallWarps + threadIdx.y) * kRowsAtOnce; first < panel.rows;
       first += parts * kTallWarps * kRowsAtOnce) {
    float values[kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) {
      values[i] = inside && first + i < panel.rows ? *panel.at(first + i, lane) : 0.0f;
    }
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) {
      const int row = first + i;
      float a = values[i];
      if (j == kMeasure) {
        sum = fmaxf(sum, fabsf(a));
        continue;
      }
      const float v = h.scale * __shfl_sync(kFullWarp, a, j & (kWidth - 1));
      if (j == kScale) {
        a *= scale.factor;
      } else if (row == j && lane >= j) {
        a = (lane == j ? h.beta : a + weight) * scale.inverse;
      } else if (row > j && lane >= j) {
        a = lane == j ? v : fmaf(v, weight, a);
      }
      if (inside && row >= j && lane >= j && row < panel.rows) *panel.at(row, lane) = a;

      const float x = __shfl_sync(kFullWarp, a, (j + 1) & (kWidth - 1));
      if (row == j + 1) *next = a;
      if (row > j + 1) sum = fmaf(x, a, sum);
    }
  }
  sum = j == kMeasure ? reduce_warps<Max>(sum, partials[1]) : reduce_warps<Plus>(sum, partials[1]);
  if (threadIdx.y == 0) next[kWidth * (1 + part)] = sum;
}

}  // namespace

Status factor_tall_panel(const Params& p, int panel, int parts, Stream stream) {
  const LaunchShape shape{dim3(p.batch * parts), dim3(kWidth, kTallWarps)};
  const int corner = kWidth * panel, reflectors = std::min(p.reflectors() - corner, kWidth);
  Status status;
  for (int j = kMeasure; j < reflectors && status.ok(); ++j) {
    status = launch<tall_panel_kernel>(shape, stream, p, corner, parts, j);
  }
  return status;
}

}  // namespace ltx::qr
