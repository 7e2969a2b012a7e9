// GEMV, for an M of up to 16: bound by reading the weights.
//
// Weights go from memory straight into the tensor cores' registers, 16 bytes at a time: a dot product does
// not care in which order K comes, so long as x is read in the same. A block's 16 rows are two groups of
// eight, chosen so that one thread ends up with both values that its epilogue combines: a gate and its
// factor, or the two that RoPE turns.
#pragma once

#include "gemm/kv_append.cuh"
#include "gemm/tiles.h"
#include "host/launch.cuh"
#include "ptx/mma.cuh"

namespace ltx::gemm {
// Each arch's source needs kernels of its own, under its own symbols.
namespace {

constexpr int kGroupRows = 8;

constexpr int gemv_blocks(const Params& p, int output) {
  return ceil_div(p.projections[output].n, p.glu ? kGroupRows : 2 * kGroupRows);
}

// A block's two groups of weight rows.
struct RowGroups {
  int output = 0;
  int first_rows[2];

  __device__ __forceinline__ RowGroups(const DecodeParams& p, int block) {
    while (block >= gemv_blocks(p, output)) block -= gemv_blocks(p, output++);
    const int apart = p.glu ? 0 : p.append.head_dim ? p.append.head_dim / 2 : kGroupRows;
    first_rows[0] = block * kGroupRows + (p.glu ? 0 : block * kGroupRows / apart * apart);
    first_rows[1] = first_rows[0] + apart;
  }

  __device__ __forceinline__ const Projection& projection(const Params& p, int group) const {
    return p.projections[p.glu ? group : output];
  }

  // Rows past the end repeat the last.
  __device__ __forceinline__ int n_idx(const Params& p, int group, int row) const {
    return min(first_rows[group] + row, p.projections[output].n - 1);
  }

  template <class T>
  __device__ __forceinline__ const T* weights(const Params& p, int group, int row) const {
    return row_of<T>(projection(p, group).weight, n_idx(p, group, row));
  }
};

// For one row of x and one weight row of each group. It loads what it needs before the main loop.
template <class T>
class GemvEpilogue {
 public:
  __device__ __forceinline__ GemvEpilogue(const DecodeParams& p, const RowGroups& groups, int m_idx, int row)
      : p(p), groups(groups), m_idx(m_idx), row(row) {}

  __device__ __forceinline__ void load() {
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      const T* from = static_cast<const T*>(groups.projection(p, group).bias);
      if (from) bias[group] = from[groups.n_idx(p, group, row)];
      extras[group].load(p, m_idx, groups.n_idx(p, group, row));
    }
    if (appends()) rotary.load(p.append, m_idx, groups.n_idx(p, 0, row));
  }

  __device__ __forceinline__ void finish(Floats<2> acc) const {
    acc = acc + Floats<2>{bias[0], bias[1]};
    if (appends()) return rotary.write(p, groups.output, m_idx, groups.n_idx(p, 0, row), {acc[0], acc[1]});
    Floats<2> y = acc;
    with_activation<T>(p.activation, [&](auto activation) { y = map(activation, y); });
    if (p.glu) y[0] *= acc[1];
    const Projection& output = p.projections[groups.output];
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      const int n_idx = groups.first_rows[group] + row;
      if (n_idx >= output.n || (group == 1 && p.glu)) break;
      static_cast<T*>(output.out)[int64_t{m_idx} * output.n + n_idx] =
          static_cast<T>(extras[group].apply(p, {y[group]})[0]);
    }
  }

 private:
  const DecodeParams& p;
  const RowGroups& groups;
  const int m_idx, row;
  T bias[2] = {};
  GateAndResidual<T, 1> extras[2];
  RotaryPair<T> rotary;

  __device__ __forceinline__ bool appends() const { return p.append.head_dim && !p.append.norms[0].weight; }
};

// By the whole block. A warp sums one row of x, or a share of one if there are few.
template <class T, int kWarps, int kTileM>
__device__ __forceinline__ void sum_squares(const Params& p, int shares, float (&squares)[kTileM][kWarps]) {
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize, share = warp % shares;
#pragma unroll 1
  for (int m_idx = warp / shares; m_idx < p.m; m_idx += kWarps / shares) {
    float total = 0.0f;
#pragma unroll 1
    for (int first = (share * kWarpSize + lane) * 8; first < p.k; first += 4 * shares * kWarpSize * 8) {
      Packed<T, 8> x[4] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int column = first + i * shares * kWarpSize * 8;
        if (column < p.k) x[i] = load<T, 8>(row_of<T>(p.x, m_idx) + column);
      }
#pragma unroll
      for (const auto& each : x) total += sum_of_squares(each.floats());
    }
    total = warp_sum(total);
    if (lane == 0) squares[m_idx][share] = total;
  }
  __syncthreads();
}

// What a thread reads of 32 columns: eight of them, from its row of each group and its one or two rows of x.
template <class T, int kMTiles, bool kNormed>
struct GemvStep {
  static constexpr int kColumns = 32;

  struct Sources {
    const T *weights[2], *x[kMTiles], *norm_weight;
  };

  Packed<T, 8> weights[2], x[kMTiles], norm_weight;

  __device__ __forceinline__ void load(const Sources& from, int column, bool inside) {
#pragma unroll
    for (int group = 0; group < 2; ++group)
      ptx::load_or_zero<true>(weights[group].words, from.weights[group] + column, inside);
#pragma unroll
    for (int tile = 0; tile < kMTiles; ++tile)
      ptx::load_or_zero<false>(x[tile].words, from.x[tile] + column, inside);
    if constexpr (kNormed) ptx::load_or_zero<false>(norm_weight.words, from.norm_weight + column, inside);
  }

  // For each group, [m][n] as mma.sync lays them out.
  __device__ __forceinline__ void mma(float (&acc)[2][4]) const {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const uint32_t *first = x[0].words, *second = x[kMTiles - 1].words;
      const uint32_t a[4] = {first[i], second[i], first[i + 1], second[i + 1]};
#pragma unroll
      for (int group = 0; group < 2; ++group) ptx::mma<T>(acc[group], a, weights[group].words + i);
    }
  }
};

template <class T, class Tiles, int kMTiles, bool kNormed>
__global__ __launch_bounds__(Tiles::kWarps* kWarpSize,
                             Tiles::kBlocks) void gemv(const __grid_constant__ DecodeParams p,
                                                       const uint32_t first_wave) {
  using Step = GemvStep<T, kMTiles, kNormed>;
  constexpr int kWarps = Tiles::kWarps, kSteps = Tiles::kSteps, kTileM = 8 * kMTiles;
  constexpr int kLoopK = kWarps * kSteps * Step::kColumns;
  // bf16 has the range to scale the accumulators instead of x, and so need not wait for the norm.
  constexpr bool kNormsFirst = kNormed && std::is_same_v<T, __half>, kNormsLast = kNormed && !kNormsFirst;
  static_assert(kWarps * kWarpSize >= kTileM * kGroupRows);
  __shared__ float squares[kTileM][kWarps];
  __shared__ __align__(16) float2 warp_acc[kWarps][kTileM][kGroupRows];

  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const int own_row = lane / 4;  // of each group, and of each tile along M
  const RowGroups groups(p, blockIdx.x);

  // Only as far as L2: the kernel before this one may still be writing the weights.
  ptx::pdl_launch_dependents();
  if (blockIdx.x < first_wave && lane == 0) {
#pragma unroll 1
    for (int row = warp; row < 2 * kGroupRows; row += kWarps) {
      const T* from =
          row < kGroupRows ? groups.weights<T>(p, 0, row) : groups.weights<T>(p, 1, row - kGroupRows);
      ptx::prefetch_to_l2(from, min(Tiles::kPrefetchBytes, 2 * p.k));
    }
  }

  const int warp_column = warp * kSteps * Step::kColumns, own_column = warp_column + lane % 4 * 8;
  const auto own_m = [&](int tile) { return min(8 * tile + own_row, p.m - 1); };
  typename Step::Sources sources;
#pragma unroll
  for (int group = 0; group < 2; ++group)
    sources.weights[group] = groups.weights<T>(p, group, own_row) + own_column;
#pragma unroll
  for (int tile = 0; tile < kMTiles; ++tile) sources.x[tile] = row_of<T>(p.x, own_m(tile)) + own_column;
  sources.norm_weight = static_cast<const T*>(p.norm.weight) + own_column;
  Step steps[kSteps];
  const auto load = [&](int step, int loop_column) {
    const int column = loop_column + step * Step::kColumns;
    steps[step].load(sources, column, column < p.k - own_column);
  };

  ptx::pdl_wait();
#pragma unroll
  for (int step = 0; step < kSteps; ++step) load(step, 0);
  const int out_m = threadIdx.x / kGroupRows, out_row = threadIdx.x % kGroupRows;
  GemvEpilogue<T> epilogue(p, groups, out_m, out_row);
  if (out_m < p.m) epilogue.load();

  const auto inverse_rms_of = [&](int m_idx, int shares) {
    float total = 0.0f;
#pragma unroll
    for (int share = 0; share < kWarps; ++share) total += share < shares ? squares[m_idx][share] : 0.0f;
    return rsqrtf(total / p.k + p.norm.eps);
  };
  float inverse_rms[kMTiles];
  if constexpr (kNormsFirst) {
    const int shares = max(kWarps >> (32 - __clz(p.m - 1)), 1);
    sum_squares<T>(p, shares, squares);
#pragma unroll
    for (int tile = 0; tile < kMTiles; ++tile) inverse_rms[tile] = inverse_rms_of(own_m(tile), shares);
  }

  float acc[2][4] = {}, own_squares[kMTiles] = {};
#pragma unroll 1
  for (int column = 0; column < p.k - warp_column; column += kLoopK) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int tile = 0; tile < kMTiles; ++tile) {
        Packed<T, 8>& x = steps[step].x[tile];
        if constexpr (kNormsFirst)
          x = pack<T>(x.floats() * inverse_rms[tile] * steps[step].norm_weight.floats());
        if constexpr (kNormsLast) {
          own_squares[tile] += sum_of_squares(x.floats());
          x = rounded_product(x, steps[step].norm_weight);
        }
      }
      steps[step].mma(acc);
      load(step, column + kLoopK);
    }
  }

#pragma unroll
  for (int tile = 0; tile < kMTiles; ++tile) {
    reinterpret_cast<float4*>(warp_acc[warp][8 * tile + own_row])[lane % 4] = {
        acc[0][2 * tile], acc[1][2 * tile], acc[0][2 * tile + 1], acc[1][2 * tile + 1]};
    if constexpr (kNormsLast) {
      const float row_total = warp_sum(own_squares[tile], 4);
      if (lane % 4 == 0) squares[8 * tile + own_row][warp] = row_total;
    }
  }
  __syncthreads();
  if (out_m >= p.m) return;
  Floats<2> total{};
#pragma unroll
  for (const auto& of_warp : warp_acc) {
    const float2 part = of_warp[out_m][out_row];
    total = total + Floats<2>{part.x, part.y};
  }
  epilogue.finish(kNormsLast ? total * inverse_rms_of(out_m, kWarps) : total);
}

template <class T, class Tiles>
Status launch_gemv(const DecodeParams& p, const DeviceFacts& device, Stream stream) {
  int blocks = 0;
  for (int output = 0; output < outputs_of(p); ++output) blocks += gemv_blocks(p, output);
  const LaunchShape shape{dim3(blocks), dim3(Tiles::kWarps * kWarpSize)};
  const uint32_t first_wave = Tiles::kBlocks * device.multiprocessors;
  const Status status = dispatch_bool(p.norm.weight, [&](auto normed) {
    constexpr bool kNormed = decltype(normed)::value;
    return p.m <= 8 ? launch<gemv<T, Tiles, 1, kNormed>>(shape, stream, p, first_wave)
                    : launch<gemv<T, Tiles, 2, kNormed>>(shape, stream, p, first_wave);
  });
  if (!status.ok() || !p.append.norms[0].weight) return status;
  const int heads = std::max(p.projections[kQueries].n, p.projections[kKeys].n) / p.append.head_dim;
  return launch<norm_and_append<T>>({dim3(heads, p.m, 3), dim3(round_up(p.append.head_dim / 2, kWarpSize))},
                                    stream, p);
}

}  // namespace
}  // namespace ltx::gemm
