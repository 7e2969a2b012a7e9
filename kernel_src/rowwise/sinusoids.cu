// The tables of positions and timesteps that a step begins with. PyTorch takes 10 to 35 launches for each,
// while the GPU has nothing else to do. Angles reach 15,000, so every rounding on their way is PyTorch's own.
#include "device/vector.cuh"
#include "host/integer.h"
#include "host/launch.cuh"
#include "ptx/pdl.cuh"
#include "rowwise/api.h"

namespace ltx::rowwise {
namespace {

constexpr int kThreads = 256, kRows = 64;
static_assert(kRows * kMaxRopeAxes <= kThreads);

// theta^linspace(0, 1, count) * pi / 2
template <class F>
__device__ __forceinline__ float frequency_of(F theta, int index, int count) {
  const F step = F{1} / (count - 1);
  const F exponent = index < count / 2 ? step * index : std::fma(-step, F(count - 1 - index), F{1});
  return std::pow(theta, exponent) * F{1.5707963267948966};
}

// From -1 to 1 over the axis's extent.
__device__ __forceinline__ float position_of(const RopeTablesParams& p, int row, int axis) {
  const RopeAxis& own = p.axes[axis];
  float coordinate = row / own.tokens_per_step % own.steps;
  if (p.coords) {
    const float* start =
        p.coords + row / p.tokens * p.strides[0] + axis * p.strides[1] + row % p.tokens * p.strides[2];
    coordinate = (start[0] + start[p.strides[3]]) * 0.5f;
  }
  return 2.0f * __fmul_rn(__fmul_rn(coordinate, own.scale), own.inverse_extent) - 1.0f;
}

// A thread keeps to a column, and so to one frequency.
__global__ __launch_bounds__(kThreads) void fill_rope_tables(const __grid_constant__ RopeTablesParams p) {
  __shared__ float positions[kMaxRopeAxes][kRows];
  const int first_row = blockIdx.x * kRows, rows = min(kRows, p.batch * p.tokens - first_row);
  const int column = blockIdx.y * kThreads + threadIdx.x, angle = max(column - p.width % p.axis_count, 0);
  const int index = angle / p.axis_count, count = p.width / p.axis_count;
  const float frequency = column < p.width % p.axis_count ? 0.0f
                          : p.in_fp64                     ? frequency_of<double>(p.theta, index, count)
                                                          : frequency_of<float>(p.theta, index, count);
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  if (const int axis = threadIdx.x / kRows, row = threadIdx.x % kRows; axis < p.axis_count && row < rows)
    positions[axis][row] = position_of(p, first_row + row, axis);
  __syncthreads();
  if (column >= p.width) return;

  const float* own = positions[angle % p.axis_count];
  int64_t at = int64_t{first_row} * p.width + column;
#pragma unroll 2
  for (int row = 0; row < rows; ++row, at += p.width) sincosf(own[row] * frequency, &p.sin[at], &p.cos[at]);
}

__global__ __launch_bounds__(kThreads) void embed_timesteps(const __grid_constant__ TimestepParams p) {
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  const float timestep = scale_of(p.timesteps, blockIdx.x);
  float* row = p.out + int64_t{2} * p.frequencies * blockIdx.x;
  float *sin = row + p.cos_first * p.frequencies, *cos = row + !p.cos_first * p.frequencies;
  for (int i = threadIdx.x; i < p.frequencies; i += kThreads) {
    const float frequency = expf(__fmul_rn(__fmul_rn(p.log_lowest, i), p.inverse_span));
    sincosf(__fmul_rn(__fmul_rn(timestep, frequency), p.scale), &sin[i], &cos[i]);
  }
}

}  // namespace

Status rope_tables(const RopeTablesParams& p, Stream stream) {
  const dim3 grid(ceil_div(p.batch * p.tokens, kRows), ceil_div(p.width, kThreads));
  return launch<fill_rope_tables>({grid, dim3(kThreads)}, stream, p);
}

Status timestep_embedding(const TimestepParams& p, Stream stream) {
  return launch<embed_timesteps>({dim3(p.count), dim3(kThreads)}, stream, p);
}

}  // namespace ltx::rowwise
