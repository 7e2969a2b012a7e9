// The transpose of the rotary embedding, of queries and keys in one launch.
//
// A pair (a, b) became (a cos_a - b sin_a, b cos_b + a sin_b). The transpose is the same map with the sines
// (-sin_b, -sin_a). Negating them is enough only for tables that repeat their values, which nothing promises.
#include "device/rotary.cuh"
#include "rowwise/rows.cuh"

namespace ltx::rowwise {
namespace {

constexpr int kBlockThreads = 128;

template <int N>
__device__ __forceinline__ Floats<N> swap_pairs(const Floats<N>& values) {
  Floats<N> result;
#pragma unroll
  for (int i = 0; i < N; ++i) result[i] = values[i ^ 1];
  return result;
}

// A thread has a vector from the first half of a head and its twin from the second. Rows run (token, sample,
// q heads then k heads), so that a row of the tables comes from memory once.
template <class T, class Table, Pairing kPairing>
__global__ __launch_bounds__(kBlockThreads) void transposed_rope(
    const __grid_constant__ RopeParams p, const __grid_constant__ RowGrid<uint32_t> grid,
    const __grid_constant__ Divisor<uint32_t> half) {
  constexpr int N = kVectorLanes<T>;
  constexpr int kTableLanes = kPairing == Pairing::kAdjacentCompact ? N / 2 : N;

  const auto [own_row, first] = divide(blockIdx.x * kBlockThreads + threadIdx.x, half);
  const auto [token, sample, any_head] = grid.index(min(own_row, grid.rows - 1));
  const uint32_t query_heads = p.q.heads;
  const RopeInput& input = any_head < query_heads ? p.q : p.k;
  const uint32_t head = any_head < query_heads ? any_head : any_head - query_heads;
  const RowIndex<uint64_t> index{sample, token, head};
  const uint32_t vectors = static_cast<uint64_t>(p.head_dim) / N;
  const uint32_t at[2] = {first, min(first + half.value, vectors - 1)};
  pdl_launch_and_wait();

  Floats<N> grad[2];
  Floats<kTableLanes> cos[2], sin[2];
#pragma unroll
  for (int v = 0; v < 2; ++v) {
    grad[v] = Row<N>(input.x, index).template floats<T>(at[v]);
    cos[v] = Row<kTableLanes>(p.cos, index).template floats<Table>(at[v]);
    sin[v] = Row<kTableLanes>(p.sin, index).template floats<Table>(at[v]) * -1.0f;
  }

  if constexpr (kPairing == Pairing::kHalves) rotate_halves(grad, cos, {sin[1], sin[0]});
  const uint32_t out_row =
      (sample * static_cast<uint32_t>(p.tokens) + token) * static_cast<uint32_t>(input.heads) + head;
#pragma unroll
  for (int v = 0; v < 2; ++v) {
    if constexpr (kPairing == Pairing::kAdjacent) {
      rotate_adjacent(grad[v], cos[v], swap_pairs(sin[v]));
    } else if constexpr (kPairing == Pairing::kAdjacentCompact) {
      rotate_adjacent(grad[v], repeat_for_pairs(cos[v]), repeat_for_pairs(sin[v]));
    }
    const bool inside = own_row < grid.rows && first + v * half.value < vectors;
    OutputRow<T, N>(input.out, out_row, vectors).write_if(inside, at[v], pack<T>(grad[v]));
  }
}

}  // namespace

Status rope_backward(const RopeParams& p, Stream stream) {
  const RowGrid<uint32_t> grid(p.tokens, p.batch, p.q.heads + p.k.heads);
  const int64_t half = ceil_div(p.head_dim / vector_lanes(p.q.x.dtype), 2);
  const LaunchShape shape{dim3(ceil_div(grid.rows * half, kBlockThreads)), dim3(kBlockThreads)};

  return dispatch_dtype(p.q.x.dtype, [&](auto element) {
    return dispatch_bool(p.cos.dtype == Dtype::kFloat32, [&](auto wide_tables) {
      using T = decltype(element);
      using Table = std::conditional_t<decltype(wide_tables)::value, float, T>;
      const Divisor<uint32_t> threads(half);
      switch (p.pairing) {
        case Pairing::kHalves:
          return launch<transposed_rope<T, Table, Pairing::kHalves>>(shape, stream, p, grid, threads);
        case Pairing::kAdjacent:
          return launch<transposed_rope<T, Table, Pairing::kAdjacent>>(shape, stream, p, grid, threads);
        default:
          return launch<transposed_rope<T, Table, Pairing::kAdjacentCompact>>(shape, stream, p, grid,
                                                                              threads);
      }
    });
  });
}

}  // namespace ltx::rowwise
