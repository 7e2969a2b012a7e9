// RMSNorm and LayerNorm, with the residual add before them and the modulation after them.
#include "device/reduce.cuh"
#include "rowwise/rows.cuh"

namespace ltx::rowwise {
namespace {

// total / width. The correction step gives a constant row its own value as mean, and so zeros as output.
__device__ __forceinline__ float exact_mean(float total, float width, float inverse_width) {
  const float estimate = total * inverse_width;
  return fmaf(fmaf(-estimate, width, total), inverse_width, estimate);
}

template <int N>
__device__ __forceinline__ Floats<N> modulate(const Floats<N>& x, const Floats<N>& scale,
                                              const Floats<N>& shift) {
  return map([](float value, float gain, float offset) { return fmaf(value, 1.0f + gain, offset); }, x, scale,
             shift);
}

enum class Modulation { kNone, kPlain, kWithTables };

template <class T_, bool kAdds_, bool kCenters_, Modulation kModulation>
struct ResidentConfig {
  using T = T_;
  static constexpr bool kAdds = kAdds_;
  static constexpr bool kCenters = kCenters_;
  static constexpr bool kModulates = kModulation != Modulation::kNone;
  static constexpr bool kHasTables = kModulation == Modulation::kWithTables;
};

// A thread's V vectors of one row, as they were loaded.
template <class T, int V>
struct Slice {
  static constexpr int N = kVectorLanes<T>;
  Packed<T, N> vectors[V];

  __device__ __forceinline__ void load(const Row<N>& row, const uint32_t (&at)[V]) {
#pragma unroll
    for (int v = 0; v < V; ++v) vectors[v] = row.template packed<T>(at[v]);
  }

  __device__ __forceinline__ Floats<N> operator[](int v) const { return vectors[v].floats(); }
};

template <int V, class Body>
__device__ __forceinline__ void for_each(Body body) {
#pragma unroll
  for (int v = 0; v < V; ++v) body(v);
}

// The row stays in registers. An H200 leaves about 25 instructions an element, so an absent operand
// costs one branch for the whole slice, and threads past the end repeat work instead of branching.
template <class Config>
__global__ __launch_bounds__(kMaxResidentThreads) void resident_norm(
    const __grid_constant__ NormParams p, const __grid_constant__ RowGrid<uint32_t> grid,
    const float inverse_width, const uint32_t prefetch_distance) {
  using T = typename Config::T;
  constexpr int N = kVectorLanes<T>;
  constexpr int V = kResidentVectors;

  const uint32_t vectors = static_cast<uint32_t>(p.shape.width) / N;
  const uint32_t row = min(thread_row<uint32_t>(), grid.rows - 1);
  const uint32_t own_vectors = thread_row<uint32_t>() < grid.rows ? vectors : 0;
  const auto index = grid.index(row);
  const auto inside = [&](int v) { return threadIdx.x + v * blockDim.x < own_vectors; };
  const auto kept = [&](int v, float value) {
    return __int_as_float(__float_as_int(value) & -int{inside(v)});
  };
  uint32_t at[V];
  for_each<V>([&](int v) { at[v] = min(threadIdx.x + v * blockDim.x, vectors - 1); });
  enter_grid();

  Slice<T, V> input, residual, gain, offset;
  Slice<T, V> extra, more;  // the gate and its table; then the other two tables, or the weight
  input.load({p.x, index}, at);
  if constexpr (Config::kAdds) residual.load({p.residual, index}, at);
  if constexpr (Config::kModulates) {
    gain.load({p.scale, index}, at);
    offset.load({p.shift, index}, at);
    if (!Config::kHasTables && p.weight) extra.load(Row<N>(p.weight), at);
  } else {
    if (p.weight) gain.load(Row<N>(p.weight), at);
    if (Config::kCenters && p.bias) offset.load(Row<N>(p.bias), at);
  }
  // A residual keeps enough loads in flight by itself.
  if (!Config::kAdds && blockDim.x >= kWarpSize && threadIdx.x == 0 && row + prefetch_distance < grid.rows) {
    ptx::prefetch_to_l2(Row<N>(p.x, grid.index(row + prefetch_distance)).start, vectors * kVectorBytes);
  }

  if constexpr (Config::kAdds) {
    // Rounded, so that the norm sees the very sum that the caller gets.
    if (Config::kModulates && p.gate) {
      extra.load({p.gate, index}, at);
      more.load(Row<N>(p.gate_table), at);
      for_each<V>([&](int v) { input.vectors[v] = pack<T>(fma(extra[v] + more[v], input[v], residual[v])); });
    } else {
      for_each<V>([&](int v) { input.vectors[v] = pack<T>(input[v] + residual[v]); });
    }
    const OutputRow<T, N> sum_row(p.sum, row, vectors);
    for_each<V>([&](int v) { sum_row.write_if(inside(v), at[v], input.vectors[v]); });
  }
  if constexpr (Config::kHasTables) {
    extra.load(Row<N>(p.scale_table), at);
    more.load(Row<N>(p.shift_table), at);
  }

  Floats<N> x[V];
  for_each<V>([&](int v) { x[v] = input[v]; });
  if constexpr (Config::kCenters) {
    float total = 0.0f;
    for_each<V>([&](int v) { total += kept(v, sum(x[v])); });
    const float mean = exact_mean(row_sum<0>(total), vectors * N, inverse_width);
    for_each<V>([&](int v) { x[v] = x[v] - mean; });
  }
  float squares = 0.0f;
  for_each<V>([&](int v) { squares += kept(v, sum_of_squares(x[v])); });
  const float inverse_rms = rsqrtf(fmaf(row_sum<1>(squares), inverse_width, p.eps));
  for_each<V>([&](int v) { x[v] = x[v] * inverse_rms; });

  if constexpr (Config::kHasTables) {
    if (p.weight) {
      input.load(Row<N>(p.weight), at);
      for_each<V>([&](int v) { x[v] = x[v] * input[v]; });
    }
    for_each<V>([&](int v) { x[v] = modulate(x[v], gain[v] + extra[v], offset[v] + more[v]); });
  } else if constexpr (Config::kModulates) {
    if (p.weight) for_each<V>([&](int v) { x[v] = x[v] * extra[v]; });
    for_each<V>([&](int v) { x[v] = modulate(x[v], gain[v], offset[v]); });
  } else if (Config::kCenters && p.weight && p.bias) {
    for_each<V>([&](int v) { x[v] = fma(x[v], gain[v], offset[v]); });
  } else if (Config::kCenters && p.bias) {
    for_each<V>([&](int v) { x[v] = x[v] + offset[v]; });
  } else if (p.weight) {
    for_each<V>([&](int v) { x[v] = x[v] * gain[v]; });
  }
  const OutputRow<T, N> out_row(p.out, row, vectors);
  for_each<V>([&](int v) { out_row.write_if(inside(v), at[v], pack<T>(x[v])); });
}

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
  enter_grid();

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
      if (p.scale) return run(ResidentConfig<T, false, kCenters, Modulation::kPlain>{});
      return run(ResidentConfig<T, false, kCenters, Modulation::kNone>{});
    });
  });
}

}  // namespace ltx::rowwise
