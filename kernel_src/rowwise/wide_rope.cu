// An RMSNorm over all of a token's heads, and then each head's rotary embedding, of queries and keys.
#include "device/rotary.cuh"
#include "rowwise/slice.cuh"

namespace ltx::rowwise {
namespace {

// A block has a token. A thread has a vector from the first half of a head and its twin from the second, of
// each of the kInputs, which so share one read of the tables.
template <class T, class Table, bool kHalves, int kInputs>
__global__ __launch_bounds__(kMaxResidentThreads) void wide_rope(
    const __grid_constant__ RopeParams p, const __grid_constant__ Divisor<uint32_t> batch,
    const __grid_constant__ Divisor<uint32_t> half, const float inverse_width) {
  constexpr int N = kVectorLanes<T>, kTableLanes = kHalves ? N : N / 2, kTableVectors = kHalves ? 1 : 2;
  const uint32_t heads = p.q.heads, threads = heads * half.value;
  const bool inside = threadIdx.x < threads;
  const auto by_batch = divide(blockIdx.x, batch);  // the samples may share a row of the tables
  const auto by_half = divide(min(threadIdx.x, threads - 1), half);
  const RowIndex<uint64_t> index{by_batch.remainder, by_batch.quotient, by_half.quotient};
  const uint32_t row = by_batch.remainder * static_cast<uint32_t>(p.tokens) + by_batch.quotient;
  const uint32_t at[2] = {by_half.remainder, by_half.remainder + half.value};
  const uint32_t head_start = 2 * half.value * by_half.quotient;
  const auto input = [&](int i) -> const RopeInput& { return i == 0 ? p.q : p.k; };
  pdl_launch_and_wait();

  Slice<T, 2> x[kInputs];
  Floats<kTableLanes> cos[kTableVectors], sin[kTableVectors];
  for_each<kInputs>([&](int i) { x[i].load({input(i).x, index}, at); });
  for_each<kTableVectors>([&](int v) {
    cos[v] = Row<kTableLanes>(p.cos, index).template floats<Table>(at[v]);
    sin[v] = Row<kTableLanes>(p.sin, index).template floats<Table>(at[v]);
  });
  float squares[kInputs];
  for_each<kInputs>(
      [&](int i) { squares[i] = inside ? sum_of_squares(x[i][0]) + sum_of_squares(x[i][1]) : 0.0f; });
  row_reduce<0, Plus>(squares);

  for_each<kInputs>([&](int i) {
    const float inverse_rms = rsqrtf(fmaf(squares[i], inverse_width, p.eps));
    Floats<N> y[2];
    for_each<2>([&](int v) {
      y[v] = x[i][v] * inverse_rms;
      if (input(i).weight) y[v] = y[v] * Row<N>(input(i).weight).template floats<T>(head_start + at[v]);
      if constexpr (!kHalves) rotate_adjacent(y[v], repeat_for_pairs(cos[v]), repeat_for_pairs(sin[v]));
    });
    if constexpr (kHalves) rotate_halves(y, {cos[0], cos[0]}, {sin[0], sin[0]});
    const OutputRow<T, N> out(input(i).out, row, 2 * threads);
    for_each<2>([&](int v) { out.write_if(inside, head_start + at[v], pack<T>(y[v])); });
  });
}

}  // namespace

Status wide_norm_rope(const RopeParams& p, Stream stream) {
  static_assert(kMaxWideRopeWidth == 2 * kVectorLanes<__half> * kMaxResidentThreads);
  const int half = p.head_dim / (2 * kVectorLanes<__half>);
  const LaunchShape shape{dim3(p.batch * p.tokens), dim3(round_up(p.q.heads * half, kWarpSize))};
  const float inverse_width = 1.0 / (p.q.heads * p.head_dim);
  return dispatch_half_dtype(p.q.x.dtype, [&](auto element) {
    return dispatch_bool(p.cos.dtype == Dtype::kFloat32, [&](auto wide_tables) {
      return dispatch_bool(p.pairing == Pairing::kHalves, [&](auto halves) {
        return dispatch_bool(p.k.heads > 0, [&](auto has_keys) {
          using T = decltype(element);
          using Table = std::conditional_t<decltype(wide_tables)::value, float, T>;
          return launch<wide_rope<T, Table, decltype(halves)::value, 1 + decltype(has_keys)::value>>(
              shape, stream, p, Divisor<uint32_t>(p.batch), Divisor<uint32_t>(half), inverse_width);
        });
      });
    });
  });
}

}  // namespace ltx::rowwise
