// Rotary embedding over a (t, h, w) grid, with the angles computed in the kernel.
#include <cmath>

#include "device/rotary.cuh"
#include "rowwise/rows.cuh"

namespace ltx::rowwise {
namespace {

constexpr int kBlockThreads = 128;
constexpr int kMaxRowsPerThread = 2;
constexpr int64_t kLatencyBoundElements = 1 << 19;  // below this, each thread takes one row

template <class Index>
struct Work {
  Divisor<Index> vectors_per_row;
  RowGrid<Index> heads;      // (sample, token, head)
  RowGrid<Index> positions;  // (t, h, w)
  Index rows_per_thread;
  Index h_start, w_start;  // the axes' first columns
  float slopes[3];         // log2 of the frequency falls by this much a column
};

template <class Index, class Value>
__device__ __forceinline__ Value by_axis(const Work<Index>& work, Index column, Value t, Value h, Value w) {
  return column < work.h_start ? t : column < work.w_start ? h : w;
}

template <class T, class Index>
__device__ __forceinline__ float frequency_of(const Rope3dParams& p, const Work<Index>& work, Index column) {
  const float offset = column - by_axis<Index, Index>(work, column, 0, work.h_start, work.w_start);
  if constexpr (sizeof(T) == 4) {
    const Index width =
        by_axis<Index, Index>(work, column, p.axis_widths[0], p.axis_widths[1], p.axis_widths[2]);
    return powf(p.theta, -offset / width);
  } else {
    return ptx::exp2(-offset * by_axis(work, column, work.slopes[0], work.slopes[1], work.slopes[2]));
  }
}

// A thread takes the same N columns of a few rows, which share the frequencies. N = 2 takes any strides.
template <class T, int N, class Index>
__global__ __launch_bounds__(kBlockThreads) void grid_rope(const __grid_constant__ Rope3dParams p,
                                                           const __grid_constant__ Work<Index> work) {
  constexpr int kRows = N == 2 ? 1 : kMaxRowsPerThread;

  const auto [group, at] = divide(Index{blockIdx.x} * kBlockThreads + threadIdx.x, work.vectors_per_row);
  const Index first_row = group * work.rows_per_thread;
  const Index end_row = min(first_row + work.rows_per_thread, work.heads.rows);
  Floats<N / 2> frequencies;
#pragma unroll
  for (int pair = 0; pair < N / 2; ++pair)
    frequencies[pair] = frequency_of<T, Index>(p, work, at * N + 2 * pair);
  pdl_launch_and_wait();

  Packed<T, N> x[kRows];
  Index tokens[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const auto index = work.heads.index(first_row + i);
    const Row<N == 2 ? 1 : N> x_row(p.x, index);
    tokens[i] = index.middle;
    if (first_row + i >= end_row) continue;
    if constexpr (N == 2) {
      x[i] = pack<T>(Floats<2>{x_row.template floats<T>(2 * at)[0], x_row.template floats<T>(2 * at + 1)[0]});
    } else {
      x[i] = x_row.template packed<T>(at);
    }
  }

  Floats<N / 2> cos, sin;
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (first_row + i >= end_row) break;
    if (i == 0 || tokens[i] != tokens[i - 1]) {
      const auto [t, h, w] = work.positions.index(tokens[i]);
#pragma unroll
      for (int pair = 0; pair < N / 2; ++pair) {
        const float2 turn =
            cos_sin<T>(by_axis<Index, float>(work, at * N + 2 * pair, t, h, w) * frequencies[pair]);
        cos[pair] = turn.x;
        sin[pair] = turn.y;
      }
    }
    Floats<N> y = x[i].floats();
    rotate_adjacent(y, repeat_for_pairs(cos), repeat_for_pairs(sin));
    OutputRow<T, N>(p.out, first_row + i, work.vectors_per_row.value).write(at, y);
  }
}

template <class T, int N, class Index>
Status launch_grid_rope(const Rope3dParams& p, Stream stream) {
  const int64_t rows = p.shape.rows();
  const Index rows_per_thread =
      N == 2 || rows * p.shape.width < kLatencyBoundElements ? 1 : kMaxRowsPerThread;
  Work<Index> work{Divisor<Index>(p.shape.width / N),
                   RowGrid<Index>(p.shape),
                   RowGrid<Index>(p.grid[0], p.grid[1], p.grid[2]),
                   rows_per_thread,
                   static_cast<Index>(p.axis_widths[0]),
                   static_cast<Index>(p.axis_widths[0] + p.axis_widths[1]),
                   {}};
  for (int axis = 0; axis < 3; ++axis) work.slopes[axis] = std::log2(double{p.theta}) / p.axis_widths[axis];
  const int64_t threads = ceil_div(rows, rows_per_thread) * work.vectors_per_row.value;
  const LaunchShape shape{dim3(ceil_div(threads, kBlockThreads)), dim3(kBlockThreads)};
  return launch<grid_rope<T, N, Index>>(shape, stream, p, work);
}

}  // namespace

Status rope_3d(const Rope3dParams& p, Stream stream) {
  return dispatch_dtype(p.x.dtype, [&](auto element) {
    using T = decltype(element);
    constexpr int N = kVectorLanes<T>;
    const bool vectorized = p.shape.width % N == 0 && is_vectorizable(p.x, N) && fits_32_bits(p.x) &&
                            fits_32_bits(p.shape.width) && fits_32_bits(p.shape.rows() * p.shape.width / N);
    return vectorized ? launch_grid_rope<T, N, uint32_t>(p, stream)
                      : launch_grid_rope<T, 2, uint64_t>(p, stream);
  });
}

}  // namespace ltx::rowwise
