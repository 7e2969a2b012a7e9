// RMSNorm and LayerNorm, with the residual add before them and the modulation after them.
#include "rowwise/grouped_norm.cuh"

namespace ltx::rowwise {
namespace {

// Any size, and parameters of any dtype. The later passes find the row in L1 or L2.
template <class T, int N>
__global__ __launch_bounds__(kMaxBlockThreads) void streaming_norm(
    const __grid_constant__ NormParams p, const __grid_constant__ RowGrid<uint64_t> grid,
    const float inverse_width) {
  constexpr int kLoadsInFlight = N == 1 ? 8 : 2;

  const uint64_t row = thread_row<uint64_t>();
  const uint64_t vectors = row < grid.rows ? p.shape.width / N : 0;
  const auto index = grid.index(row);
  Row<N> x_row(p.x, index);
  pdl_launch_and_wait();

  const auto plus_table = [](const Row<N>& values, const Operand& table, uint64_t at) {
    return table ? values.floats(at) + Row<N>(table).floats(at) : values.floats(at);
  };

  if (p.residual) {
    const Row<N> residual_row(p.residual, index), gate_row(p.gate, index);
    const OutputRow<T, N> sum_row(p.sum, row, vectors);
#pragma unroll 1
    for (uint64_t at = threadIdx.x; at < vectors; at += blockDim.x) {
      const Floats<N> x = x_row.template floats<T>(at), residual = residual_row.template floats<T>(at);
      sum_row.write(at, p.gate ? fma(plus_table(gate_row, p.gate_table, at), x, residual) : x + residual);
    }
    // From here on each thread reads back what it wrote.
    x_row.start = reinterpret_cast<const char*>(sum_row.start);
    x_row.column_stride = sizeof(T);
  }

  const auto thread_sum = [&](auto term) {
    float total = 0.0f;
#pragma unroll 1
    for (uint64_t first = threadIdx.x; first < vectors; first += kLoadsInFlight * blockDim.x) {
      Packed<T, N> x[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        if (first + i * blockDim.x < vectors) x[i] = x_row.template packed<T>(first + i * blockDim.x);
      }
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        if (first + i * blockDim.x < vectors) total += term(x[i].floats());
      }
    }
    return total;
  };
  float mean = 0.0f;
  if (p.centered) {
    mean = exact_mean(row_sum<0>(thread_sum([](const Floats<N>& x) { return sum(x); })), p.shape.width,
                      inverse_width);
  }
  // Not const: nvcc 13.0 crashes on a constant whose initialiser holds a lambda.
  float squares = thread_sum([&](const Floats<N>& x) { return sum_of_squares(x - mean); });
  const float inverse_rms = rsqrtf(fmaf(row_sum<1>(squares), inverse_width, p.eps));

  const Row<N> scale_row(p.scale, index), shift_row(p.shift, index);
#pragma unroll 1
  for (uint64_t at = threadIdx.x; at < vectors; at += blockDim.x) {
    Floats<N> y = (x_row.template floats<T>(at) - mean) * inverse_rms;
    if (p.rounds_first) y = pack<T>(y).floats();
    if (p.weight) y = y * Row<N>(p.weight).floats(at);
    if (p.bias) y = y + Row<N>(p.bias).floats(at);
    if (p.scale)
      y = modulate(y, plus_table(scale_row, p.scale_table, at), plus_table(shift_row, p.shift_table, at));
    OutputRow<T, N>(p.out, row, vectors).write(at, y);
  }
}

}  // namespace

Status norm(const NormParams& p, Stream stream) {
  if (!p.gate != !p.gate_table || !p.scale_table != !p.shift_table ||
      (p.residual && p.scale && !p.scale_table)) {
    return {"a table is missing"};
  }
  if (p.bias && (p.scale || !p.centered)) return {"only a LayerNorm without modulation takes a bias"};
  if (p.residual && !p.scale && (p.gate || p.centered)) return {"this residual form needs modulation"};
  const Plan plan = plan_norm(p);
  const LaunchShape shape = launch_shape(plan, p.shape.rows());
  const float inverse_width = 1.0 / p.shape.width;

  return dispatch_dtype(p.x.dtype, [&](auto element) {
    using T = decltype(element);
    if (plan.path == Path::kGrouped) {
      return p.centered ? launch_grouped_norm<T, true>(p, plan, stream)
                        : launch_grouped_norm<T, false>(p, plan, stream);
    }
    if (plan.path != Path::kResident) {
      const RowGrid<uint64_t> grid(p.shape);
      return plan.path == Path::kVector
                 ? launch<streaming_norm<T, kVectorLanes<T>>>(shape, stream, p, grid, inverse_width)
                 : launch<streaming_norm<T, 1>>(shape, stream, p, grid, inverse_width);
    }
    const auto run = [&](auto config) {
      return launch<resident_norm<decltype(config)>>(shape, stream, p, RowGrid<uint32_t>(p.shape),
                                                     inverse_width, plan.prefetch_distance);
    };
    if (p.residual && !p.scale) return run(ResidentConfig<T, true, false, Modulation::kNone>{});
    return dispatch_bool(p.centered, [&](auto centers) {
      constexpr bool kCenters = decltype(centers)::value;
      if (p.residual) return run(ResidentConfig<T, true, kCenters, Modulation::kWithTables>{});
      if (p.scale_table) return run(ResidentConfig<T, false, kCenters, Modulation::kWithTables>{});
      if (p.scale) return run(ResidentConfig<T, false, kCenters, Modulation::kNoTables>{});
      return run(ResidentConfig<T, false, kCenters, Modulation::kNone>{});
    });
  });
}

}  // namespace ltx::rowwise
