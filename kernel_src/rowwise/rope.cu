// Rotary embedding from tables, of queries and keys in one launch, with an optional RMSNorm first.
#include "device/reduce.cuh"
#include "device/rotary.cuh"
#include "rowwise/rows.cuh"

namespace ltx::rowwise {
namespace {

// One head of one token. Rows run (token, sample, q heads then k heads), so that all the rows that
// need a row of the tables are neighbours and it comes from memory once.
template <class Index>
struct Head {
  const RopeInput& input;
  RowIndex<Index> index;  // (sample, token, head)
  Index out_row;
  bool exists;
};

template <class Index>
__device__ __forceinline__ Head<Index> thread_head(const RopeParams& p, const RowGrid<Index>& grid) {
  const Index row = thread_row<Index>();
  const auto [token, sample, any_head] = grid.index(row);
  const Index query_heads = p.q.heads;
  const RopeInput& input = any_head < query_heads ? p.q : p.k;
  const Index head = any_head < query_heads ? any_head : any_head - query_heads;
  const Index out_row =
      (sample * static_cast<Index>(p.tokens) + token) * static_cast<Index>(input.heads) + head;
  return {input, {sample, token, head}, out_row, row < grid.rows};
}

template <class T_, class Table_, Pairing kPairing_, bool kNormalizes_>
struct ResidentConfig {
  using T = T_;
  using Table = Table_;
  static constexpr Pairing kPairing = kPairing_;
  static constexpr bool kNormalizes = kNormalizes_;
  static constexpr int kHeads = heads_per_thread(kPairing, kNormalizes);
};

// Each thread holds a vector from the first half of the head and its twin from the second.
template <class Config, bool kRoundsFirst = false>
__global__ __launch_bounds__(kMaxResidentThreads) void resident_rope(
    const __grid_constant__ RopeParams p, const __grid_constant__ RowGrid<uint32_t> grid,
    const float inverse_width) {
  using T = typename Config::T;
  using Table = typename Config::Table;
  constexpr int N = kVectorLanes<T>;
  constexpr int kTableLanes = Config::kPairing == Pairing::kAdjacentCompact ? N / 2 : N;

  constexpr int H = Config::kHeads;

  const auto head = thread_head(p, grid);
  const auto input = [&](int h) -> const RopeInput& { return H == 1 ? head.input : h == 0 ? p.q : p.k; };
  const Row<kTableLanes> cos_row(p.cos, head.index), sin_row(p.sin, head.index);
  const uint32_t vectors = static_cast<uint32_t>(p.head_dim) / N;
  const uint32_t half = (vectors + 1) / 2;
  const uint32_t at[2] = {threadIdx.x, threadIdx.x + half};
  const bool inside[2] = {head.exists && at[0] < half, head.exists && at[1] < vectors};
  pdl_launch_and_wait();

  Packed<T, N> x[H][2] = {}, weight[H][2];
  Packed<Table, kTableLanes> cos[2], sin[2];
#pragma unroll
  for (int v = 0; v < 2; ++v) {
    if (!inside[v]) continue;
    cos[v] = cos_row.template packed<Table>(at[v]);
    sin[v] = sin_row.template packed<Table>(at[v]);
#pragma unroll
    for (int h = 0; h < H; ++h) {
      x[h][v] = Row<N>(input(h).x, head.index).template packed<T>(at[v]);
      if (Config::kNormalizes && input(h).weight)
        weight[h][v] = Row<N>(input(h).weight).template packed<T>(at[v]);
    }
  }

#pragma unroll
  for (int h = 0; h < H; ++h) {
    Floats<N> y[2] = {x[h][0].floats(), x[h][1].floats()};
    if constexpr (Config::kNormalizes) {
      const float own = sum_of_squares(y[0]) + sum_of_squares(y[1]);
      const float inverse_rms =
          rsqrtf(fmaf(h == 0 ? row_sum<0>(own) : row_sum<1>(own), inverse_width, p.eps));
      y[0] = y[0] * inverse_rms, y[1] = y[1] * inverse_rms;
      if (input(h).weight) y[0] = y[0] * weight[h][0].floats(), y[1] = y[1] * weight[h][1].floats();
    }
    if constexpr (Config::kPairing == Pairing::kHalves) {
      constexpr auto kRotate = kRoundsFirst ? rotate_rounding<T> : rotate;
      rotate_halves<kRotate>(y, {cos[0].floats(), cos[1].floats()}, {sin[0].floats(), sin[1].floats()});
    }
#pragma unroll
    for (int v = 0; v < 2; ++v) {
      if constexpr (Config::kPairing == Pairing::kAdjacent) {
        rotate_adjacent(y[v], cos[v].floats(), sin[v].floats());
      } else if constexpr (Config::kPairing == Pairing::kAdjacentCompact) {
        rotate_adjacent(y[v], repeat_for_pairs(cos[v].floats()), repeat_for_pairs(sin[v].floats()));
      }
      OutputRow<T, N>(input(h).out, head.out_row, vectors).write_if(inside[v], at[v], pack<T>(y[v]));
    }
  }
}

// Any head_dim, strides and table dtypes, a pair at a time.
template <class T>
__global__ __launch_bounds__(kMaxBlockThreads) void scalar_rope(
    const __grid_constant__ RopeParams p, const __grid_constant__ RowGrid<uint64_t> grid,
    const float inverse_width) {
  const auto head = thread_head(p, grid);
  const Row<1> x_row(head.input.x, head.index), weight_row(head.input.weight);
  const Row<1> cos_row(p.cos, head.index), sin_row(p.sin, head.index);
  const OutputRow<T, 1> out_row(head.input.out, head.out_row, static_cast<uint64_t>(p.head_dim));
  const int64_t pairs = head.exists ? p.head_dim / 2 : 0;
  pdl_launch_and_wait();

  float inverse_rms = 1.0f;
  if (p.normalized) {
    float squares = 0.0f;
    for (int64_t column = threadIdx.x; column < 2 * pairs; column += blockDim.x) {
      squares += sum_of_squares(x_row.floats<T>(column));
    }
    inverse_rms = rsqrtf(fmaf(row_sum<0>(squares), inverse_width, p.eps));
  }

  const auto value = [&](int64_t column) {
    const float normalized = x_row.floats<T>(column)[0] * inverse_rms;
    return head.input.weight ? normalized * weight_row.floats(column)[0] : normalized;
  };
  const auto table = [&](const Row<1>& row, int64_t column) {
    return row.floats(p.pairing == Pairing::kAdjacentCompact ? column / 2 : column)[0];
  };
#pragma unroll 1
  for (int64_t pair = threadIdx.x; pair < pairs; pair += blockDim.x) {
    const int64_t a = p.pairing == Pairing::kHalves ? pair : 2 * pair;
    const int64_t b = p.pairing == Pairing::kHalves ? pair + pairs : a + 1;
    const float2 values{value(a), value(b)};
    const float2 cos{table(cos_row, a), table(cos_row, b)}, sin{table(sin_row, a), table(sin_row, b)};
    const float2 turned = p.rounds_first ? rotate_rounding<T>(values, cos, sin) : rotate(values, cos, sin);
    out_row.write(a, Floats<1>{turned.x});
    out_row.write(b, Floats<1>{turned.y});
  }
}

template <class Body>
Status dispatch_pairing(Pairing pairing, Body body) {
  switch (pairing) {
    case Pairing::kHalves: return body(std::integral_constant<Pairing, Pairing::kHalves>{});
    case Pairing::kAdjacent: return body(std::integral_constant<Pairing, Pairing::kAdjacent>{});
    default: return body(std::integral_constant<Pairing, Pairing::kAdjacentCompact>{});
  }
}

}  // namespace

Status rope(const RopeParams& p, Stream stream) {
  const Plan plan = plan_rope(p);
  const int heads_at_once = plan.path == Path::kResident ? heads_per_thread(p.pairing, p.normalized) : 1;
  const Shape rows{{p.tokens, p.batch, (p.q.heads + p.k.heads) / heads_at_once}, p.head_dim};
  const LaunchShape shape = launch_shape(plan, rows.rows());
  const float inverse_width = 1.0 / p.head_dim;

  return dispatch_dtype(p.q.x.dtype, [&](auto element) {
    using T = decltype(element);
    if (plan.path == Path::kScalar) {
      return launch<scalar_rope<T>>(shape, stream, p, RowGrid<uint64_t>(rows), inverse_width);
    }
    return dispatch_bool(p.cos.dtype == Dtype::kFloat32, [&](auto wide_tables) {
      using Table = std::conditional_t<decltype(wide_tables)::value, float, T>;
      const RowGrid<uint32_t> grid(rows);
      if (p.rounds_first) {
        using Config = ResidentConfig<T, Table, Pairing::kHalves, false>;
        return launch<resident_rope<Config, true>>(shape, stream, p, grid, inverse_width);
      }
      return dispatch_pairing(p.pairing, [&](auto pairing) {
        return dispatch_bool(p.normalized, [&](auto normalizes) {
          using Config = ResidentConfig<T, Table, decltype(pairing)::value, decltype(normalizes)::value>;
          return launch<resident_rope<Config>>(shape, stream, p, grid, inverse_width);
        });
      });
    });
  });
}

}  // namespace ltx::rowwise
