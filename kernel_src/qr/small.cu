// Matrices of up to 32 x 32, whole in the registers of a warp or a part of one: a lane takes a column.
//
// Each step writes out the top row and moves the others up, so the pivot row is always register 0 and the
// loop needs no unrolling. The identity takes the same steps, and comes out as Q^T.
#include "device/reduce.cuh"
#include "host/launch.cuh"
#include "ptx/pdl.cuh"
#include "qr/launchers.h"
#include "qr/reflector.cuh"

namespace ltx::qr {
namespace {

// Of all but the top row.
template <int kSide>
__device__ __forceinline__ float dot(const float (&x)[kSide], const float (&y)[kSide]) {
  float sums[4] = {};
#pragma unroll
  for (int row = 1; row < kSide; ++row) sums[row % 4] = fmaf(x[row], y[row], sums[row % 4]);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// Applies the reflector of x, if `wanted`, and takes off the top row.
template <int kSide>
__device__ __forceinline__ float reflect_and_pop(float (&column)[kSide], const float (&x)[kSide],
                                                 const Reflector& h, bool wanted) {
  const float product = fmaf(h.scale, dot(x, column), column[0]);
  const float weight = wanted ? -h.tau * product : 0.0f, multiple = weight * h.scale,
              top = column[0] + weight;
#pragma unroll
  for (int row = 1; row < kSide; ++row) column[row - 1] = fmaf(x[row], multiple, column[row]);
  column[kSide - 1] = 0.0f;
  return top;
}

__device__ __forceinline__ void put(const Matrices& to, int row, int column, float value) {
  if (row < to.rows && column < to.columns) *to.at(row, column) = value;
}

template <int kSide, bool kFormQ>
__global__ __launch_bounds__(kWarpSize) void small_kernel(const Params p) {
  const int lane = threadIdx.x % kSide, index = blockIdx.x * (kWarpSize / kSide) + threadIdx.x / kSide;
  // Lanes past the batch take part in the shuffles, on a matrix that they do not write.
  const int matrix = min(index, p.batch - 1);
  const Matrices packed = p.packed[matrix], tau = p.tau[matrix], q = p.q[matrix], r = p.r[matrix];
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();

  float a[kSide], identity[kSide], largest = 0.0f;
  const int height = lane < p.a.columns ? p.a.rows : 0;
  const float* address = p.a[matrix].at(0, lane);
#pragma unroll
  for (int row = 0; row < kSide; ++row, address += p.a.row_stride) {
    a[row] = row < height ? *address : 0.0f;
    identity[row] = row == lane;
  }
#pragma unroll
  for (int row = 0; row < kSide; ++row) largest = fmaxf(largest, fabsf(a[row]));
  const ColumnScale scale(largest);
#pragma unroll
  for (int row = 0; row < kSide; ++row) a[row] *= scale.factor;

  Reflector own;
#pragma unroll 1
  for (int j = 0; j < p.a.rows; ++j) {
    float x[kSide];
#pragma unroll
    for (int row = 0; row < kSide; ++row) x[row] = __shfl_sync(kFullWarp, a[row], j, kSide);
    const Reflector h = make_reflector(x[0], dot(x, x));
    if (lane == j) own = h;
    const float top = reflect_and_pop(a, x, h, lane > j);
    const float upper = (lane == j ? h.beta : top) * scale.inverse;
    const float of_q = kFormQ ? reflect_and_pop(identity, x, h, true) : 0.0f;
    if (index >= p.batch) continue;
    if (tau.columns > 0) put(packed, j, lane, lane < j ? top * own.scale : upper);
    put(r, j, lane, lane < j ? 0.0f : upper);
    if (kFormQ) put(q, lane, j, of_q);
  }
  if (index < p.batch) put(tau, 0, lane, own.tau);
}

template <int kSide>
Status launch_small(const Params& p, Stream stream) {
  if constexpr (kSide > 8) {
    if (std::max(p.a.rows, p.a.columns) <= kSide / 2) return launch_small<kSide / 2>(p, stream);
  }
  const LaunchShape shape{dim3(ceil_div(p.batch, kWarpSize / kSide)), dim3(kWarpSize)};
  return p.q.data ? launch<small_kernel<kSide, true>>(shape, stream, p)
                  : launch<small_kernel<kSide, false>>(shape, stream, p);
}

}  // namespace

Status factor_small(const Params& params, Stream stream) {
  return launch_small<kWidth>(params, stream);
}

}  // namespace ltx::qr
