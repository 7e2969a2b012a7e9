// The tuned norm, for rows that fit in a block's registers.
#pragma once

#include "rowwise/slice.cuh"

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

// Each of R rows, in place, by the whole block.
template <bool kCenters, int R, int V, int N>
__device__ __forceinline__ void normalize(Floats<N> (&x)[R][V], const Share<V>& share, float inverse_width,
                                          float eps) {
  float sums[R];
  if constexpr (kCenters) {
    for_each<R>([&](int r) { sums[r] = share.sum([&](int v) { return sum(x[r][v]); }); });
    row_reduce<0, Plus>(sums);
    for_each<R>([&](int r) {
      const float mean = exact_mean(sums[r], share.vectors * N, inverse_width);
      for_each<V>([&](int v) { x[r][v] = x[r][v] - mean; });
    });
  }
  for_each<R>([&](int r) { sums[r] = share.sum([&](int v) { return sum_of_squares(x[r][v]); }); });
  row_reduce<1, Plus>(sums);
  for_each<R>([&](int r) {
    const float inverse_rms = rsqrtf(fmaf(sums[r], inverse_width, eps));
    for_each<V>([&](int v) { x[r][v] = x[r][v] * inverse_rms; });
  });
}

template <class T, class Params, int R, int V, int N>
__device__ __forceinline__ void write_result(const Params& p, const uint32_t (&rows)[R],
                                             const Share<V>& share, Floats<N> (&x)[R][V]) {
  if constexpr (std::is_base_of_v<QuantizedNormParams, Params>) {
    write_quantized(typename Params::Value{}, p.quantized, rows, share, x);
  } else {
    write_rows<T>(p.out, rows, share, x);
  }
}

enum class Modulation { kNone, kNoTables, kWithTables };

template <class T_, bool kAdds_, bool kCenters_, Modulation kModulation>
struct ResidentConfig {
  using T = T_;
  using Params = NormParams;
  static constexpr bool kAdds = kAdds_;
  static constexpr bool kCenters = kCenters_;
  static constexpr bool kModulates = kModulation != Modulation::kNone;
  static constexpr bool kHasTables = kModulation == Modulation::kWithTables;
};

// The row stays in registers. An H200 leaves about 25 instructions an element, so an absent operand
// costs one branch for the whole slice, and threads past the end repeat work instead of branching.
template <class Config>
__global__ __launch_bounds__(kMaxResidentThreads) void resident_norm(
    const __grid_constant__ typename Config::Params p, const __grid_constant__ RowGrid<uint32_t> grid,
    const float inverse_width, const uint32_t prefetch_distance) {
  using T = typename Config::T;
  constexpr int N = kVectorLanes<T>;
  constexpr int V = kResidentVectors;

  const uint32_t vectors = static_cast<uint32_t>(p.shape.width) / N;
  const uint32_t row = min(thread_row<uint32_t>(), grid.rows - 1);
  const auto index = grid.index(row);
  const Share<V> share(vectors, thread_row<uint32_t>() < grid.rows);
  const auto& at = share.at;
  pdl_launch_and_wait();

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
  const bool narrow = blockDim.x < kWarpSize;  // a warp would issue its rows' bulk requests one by one
  if (!Config::kAdds && (narrow || threadIdx.x == 0) && row + prefetch_distance < grid.rows) {
    const char* ahead = Row<N>(p.x, grid.index(row + prefetch_distance)).start;
    if (narrow) {
      ptx::prefetch_line_to_l2(ahead + min(V * threadIdx.x, vectors - 1) * kVectorBytes);
    } else {
      ptx::prefetch_to_l2(ahead, vectors * kVectorBytes);
    }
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
    for_each<V>([&](int v) { sum_row.write_if(share.inside(v), at[v], input.vectors[v]); });
  }
  if constexpr (Config::kHasTables) {
    extra.load(Row<N>(p.scale_table), at);
    more.load(Row<N>(p.shift_table), at);
  }

  Floats<N> rows[1][V];
  auto& x = rows[0];
  for_each<V>([&](int v) { x[v] = input[v]; });
  normalize<Config::kCenters>(rows, share, inverse_width, p.eps);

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
  } else if (!Config::kCenters && p.weight && p.rounds_first) {
    for_each<V>([&](int v) { x[v] = pack<T>(x[v]).floats() * gain[v]; });
  } else if (p.weight) {
    for_each<V>([&](int v) { x[v] = x[v] * gain[v]; });
  }
  write_result<T>(p, {row}, share, rows);
}

}  // namespace
}  // namespace ltx::rowwise
