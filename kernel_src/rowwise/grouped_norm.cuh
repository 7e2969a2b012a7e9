// The norm for neighbouring rows that share their modulation, as the tokens of a sample do.
//
// Between two GEMMs the card runs at a low clock, and there resident_norm is bound by reading and adding
// up the four vectors of modulation. Here a thread does that once for a group of rows. The results are the
// same bit for bit.
#pragma once

#include "rowwise/resident_norm.cuh"

namespace ltx::rowwise {
namespace {

// To the grid, a group is a row.
template <class T, bool kCenters, class Params>
__global__ __launch_bounds__(kMaxResidentThreads) void grouped_norm(
    const __grid_constant__ Params p, const __grid_constant__ RowGrid<uint32_t> groups,
    const float inverse_width) {
  constexpr int N = kVectorLanes<T>;
  constexpr int V = kResidentVectors;
  constexpr int R = kGroupRows;

  const Share<V> share(static_cast<uint32_t>(p.shape.width) / N, thread_row<uint32_t>() < groups.rows);
  const auto index = groups.index(min(thread_row<uint32_t>(), groups.rows - 1));
  const uint32_t inner_rows = p.shape.sizes[kRowDims - 1];
  // A short last group repeats its last row.
  const auto member = [&](uint32_t r) {
    return RowIndex<uint32_t>{index.outer, index.middle, min(R * index.inner + r, inner_rows - 1)};
  };
  pdl_launch_and_wait();

  Slice<T, V> inputs[R], scale, shift, scale_table, shift_table;
  for_each<R>([&](int r) { inputs[r].load({p.x, member(r)}, share.at); });
  scale.load({p.scale, index}, share.at);
  shift.load({p.shift, index}, share.at);
  if (p.scale_table) {
    scale_table.load(Row<N>(p.scale_table), share.at);
    shift_table.load(Row<N>(p.shift_table), share.at);
  }

  Floats<N> x[R][V];
  for_each<R>([&](int r) { for_each<V>([&](int v) { x[r][v] = inputs[r][v]; }); });
  normalize<kCenters>(x, share, inverse_width, p.eps);
  for_each<V>([&](int v) {
    Floats<N> gain = scale[v], offset = shift[v];
    if (p.scale_table) gain = gain + scale_table[v], offset = offset + shift_table[v];
    for_each<R>([&](int r) { x[r][v] = modulate(x[r][v], gain, offset); });
  });

  uint32_t rows[R];
  const uint32_t first_row = (index.outer * groups.middle.value + index.middle) * inner_rows;
  for_each<R>([&](int r) { rows[r] = first_row + member(r).inner; });
  write_result<T>(p, rows, share, x);
}

template <class T, bool kCenters, class Params>
Status launch_grouped_norm(const Params& p, const Plan& plan, Stream stream) {
  const RowGrid<uint32_t> groups(p.shape.sizes[0], p.shape.sizes[1], ceil_div(p.shape.sizes[2], kGroupRows));
  const float inverse_width = 1.0 / p.shape.width;
  return launch<grouped_norm<T, kCenters, Params>>(launch_shape(plan, groups.rows), stream, p, groups,
                                                   inverse_width);
}

}  // namespace
}  // namespace ltx::rowwise
