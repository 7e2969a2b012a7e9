// The product of up to 16 tokens, bound by reading the weights.
//
// Weights go from memory straight into the tensor cores' registers, 16 bytes at a time: a sum does not
// care in which order its columns come, so long as x is read in the same. A block's 16 rows are two groups
// of eight, chosen so that one thread ends up with both values that its epilogue joins: a gate and its
// factor, or the two that RoPE turns.
#pragma once

#include "gemm/append.cuh"
#include "gemm/tiles.h"
#include "host/launch.cuh"
#include "ptx/mma.cuh"

namespace ltx::gemm {
// Each arch's source needs kernels of its own, under its own symbols.
namespace {

constexpr int kGroupRows = 8;

constexpr int gemv_blocks(const Params& p, int output) {
  return ceil_div(p.projections[output].features, p.paired ? kGroupRows : 2 * kGroupRows);
}

// A block's two groups of rows.
struct RowGroups {
  int output = 0;
  int first_rows[2];

  __device__ __forceinline__ RowGroups(const StepParams& p, int block) {
    while (block >= gemv_blocks(p, output)) block -= gemv_blocks(p, output++);
    const int apart = p.paired ? 0 : p.append.head_size ? p.append.head_size / 2 : kGroupRows;
    first_rows[0] = block * kGroupRows + (p.paired ? 0 : block * kGroupRows / apart * apart);
    first_rows[1] = first_rows[0] + apart;
  }

  __device__ __forceinline__ const Projection& projection(const Params& p, int group) const {
    return p.projections[p.paired ? group : output];
  }

  // Rows past the end repeat the last.
  __device__ __forceinline__ int feature(const Params& p, int group, int row) const {
    return min(first_rows[group] + row, p.projections[output].features - 1);
  }

  template <class T>
  __device__ __forceinline__ const T* weights(const Params& p, int group, int row) const {
    return row_of<T>(projection(p, group).weight, feature(p, group, row));
  }
};

// For one token and one row of each group. It loads what it needs before the main loop.
template <class T>
class GemvEpilogue {
 public:
  __device__ __forceinline__ GemvEpilogue(const StepParams& p, const RowGroups& groups, int token, int row)
      : p(p), groups(groups), token(token), row(row) {}

  __device__ __forceinline__ void load() {
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      const T* from = static_cast<const T*>(groups.projection(p, group).bias);
      if (from) bias[group] = from[groups.feature(p, group, row)];
      extras[group].load(p, token, groups.feature(p, group, row));
    }
    if (appends()) rotary.load(p.append, token, groups.feature(p, 0, row));
  }

  __device__ __forceinline__ void finish(Floats<2> sums) const {
    sums = sums + Floats<2>{bias[0], bias[1]};
    if (appends())
      return rotary.write(p, groups.output, token, groups.feature(p, 0, row), {sums[0], sums[1]});
    Floats<2> y = sums;
    with_activation<T>(p.activation, [&](auto activation) { y = map(activation, y); });
    if (p.paired) y[0] *= sums[1];
    const Projection& output = p.projections[groups.output];
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      const int feature = groups.first_rows[group] + row;
      if (feature >= output.features || (group == 1 && p.paired)) break;
      static_cast<T*>(output.out)[int64_t{token} * output.features + feature] =
          static_cast<T>(extras[group].apply(p, {y[group]})[0]);
    }
  }

 private:
  const StepParams& p;
  const RowGroups& groups;
  const int token, row;
  T bias[2] = {};
  GateAndResidual<T, 1> extras[2];
  RotaryPair<T> rotary;

  __device__ __forceinline__ bool appends() const { return p.append.head_size && !p.append.norms[0].weight; }
};

// By the whole block. A warp sums one token, or a share of one if there are few.
template <class T, int kWarps, int kTokens>
__device__ __forceinline__ void sum_squares(const Params& p, int shares, float (&squares)[kTokens][kWarps]) {
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize, share = warp % shares;
#pragma unroll 1
  for (int token = warp / shares; token < p.tokens; token += kWarps / shares) {
    float total = 0.0f;
#pragma unroll 1
    for (int first = (share * kWarpSize + lane) * 8; first < p.depth; first += 4 * shares * kWarpSize * 8) {
      Packed<T, 8> x[4] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int column = first + i * shares * kWarpSize * 8;
        if (column < p.depth) x[i] = load<T, 8>(row_of<T>(p.x, token) + column);
      }
#pragma unroll
      for (const auto& each : x) total += sum_of_squares(each.floats());
    }
    total = warp_sum(total);
    if (lane == 0) squares[token][share] = total;
  }
  __syncthreads();
}

// What a thread reads of 32 columns: eight of them, from its row of each group and its one or two tokens.
template <class T, int kTokenTiles, bool kNormed>
struct GemvStep {
  static constexpr int kColumns = 32;

  struct Sources {
    const T *weights[2], *x[kTokenTiles], *norm_weight;
  };

  Packed<T, 8> weights[2], x[kTokenTiles], norm_weight;

  __device__ __forceinline__ void load(const Sources& from, int column, bool inside) {
#pragma unroll
    for (int group = 0; group < 2; ++group)
      ptx::load_or_zero<true>(weights[group].words, from.weights[group] + column, inside);
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile)
      ptx::load_or_zero<false>(x[tile].words, from.x[tile] + column, inside);
    if constexpr (kNormed) ptx::load_or_zero<false>(norm_weight.words, from.norm_weight + column, inside);
  }

  // For each group, [token][row] as mma.sync lays them out.
  __device__ __forceinline__ void multiply(float (&sums)[2][4]) const {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const uint32_t *first = x[0].words, *second = x[kTokenTiles - 1].words;
      const uint32_t tokens[4] = {first[i], second[i], first[i + 1], second[i + 1]};
#pragma unroll
      for (int group = 0; group < 2; ++group) ptx::mma<T>(sums[group], tokens, weights[group].words + i);
    }
  }
};

template <class T, class Tiles, int kTokenTiles, bool kNormed>
__global__ __launch_bounds__(Tiles::kWarps* kWarpSize,
                             Tiles::kBlocks) void gemv(const __grid_constant__ StepParams p,
                                                       const uint32_t first_wave) {
  using Step = GemvStep<T, kTokenTiles, kNormed>;
  constexpr int kWarps = Tiles::kWarps, kSteps = Tiles::kSteps, kTokens = 8 * kTokenTiles;
  constexpr int kRoundColumns = kWarps * kSteps * Step::kColumns;
  // bf16 has the range to scale the sums instead of x, and so need not wait for the norm.
  constexpr bool kNormsFirst = kNormed && std::is_same_v<T, __half>, kNormsLast = kNormed && !kNormsFirst;
  static_assert(kWarps * kWarpSize >= kTokens * kGroupRows);
  __shared__ float squares[kTokens][kWarps];
  __shared__ __align__(16) float2 partial_sums[kWarps][kTokens][kGroupRows];

  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const int own_row = lane / 4;  // of each group, and of each tile of tokens
  const RowGroups groups(p, blockIdx.x);

  // Only as far as L2: the kernel before this one may still be writing the weights.
  ptx::release_next_grid();
  if (blockIdx.x < first_wave && lane == 0) {
#pragma unroll 1
    for (int row = warp; row < 2 * kGroupRows; row += kWarps) {
      const T* from =
          row < kGroupRows ? groups.weights<T>(p, 0, row) : groups.weights<T>(p, 1, row - kGroupRows);
      ptx::prefetch_to_l2(from, min(Tiles::kPrefetchBytes, 2 * p.depth));
    }
  }

  const int warp_column = warp * kSteps * Step::kColumns, own_column = warp_column + lane % 4 * 8;
  const auto own_token = [&](int tile) { return min(8 * tile + own_row, p.tokens - 1); };
  typename Step::Sources sources;
#pragma unroll
  for (int group = 0; group < 2; ++group)
    sources.weights[group] = groups.weights<T>(p, group, own_row) + own_column;
#pragma unroll
  for (int tile = 0; tile < kTokenTiles; ++tile)
    sources.x[tile] = row_of<T>(p.x, own_token(tile)) + own_column;
  sources.norm_weight = static_cast<const T*>(p.norm.weight) + own_column;
  Step steps[kSteps];
  const auto load = [&](int step, int round_column) {
    const int column = round_column + step * Step::kColumns;
    steps[step].load(sources, column, column < p.depth - own_column);
  };

  ptx::wait_for_prior_grid();
#pragma unroll
  for (int step = 0; step < kSteps; ++step) load(step, 0);
  const int out_token = threadIdx.x / kGroupRows, out_row = threadIdx.x % kGroupRows;
  GemvEpilogue<T> epilogue(p, groups, out_token, out_row);
  if (out_token < p.tokens) epilogue.load();

  const auto inverse_rms_of = [&](int token, int shares) {
    float total = 0.0f;
#pragma unroll
    for (int share = 0; share < kWarps; ++share) total += share < shares ? squares[token][share] : 0.0f;
    return rsqrtf(total / p.depth + p.norm.eps);
  };
  float inverse_rms[kTokenTiles];
  if constexpr (kNormsFirst) {
    const int shares = max(kWarps >> (32 - __clz(p.tokens - 1)), 1);
    sum_squares<T>(p, shares, squares);
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile)
      inverse_rms[tile] = inverse_rms_of(own_token(tile), shares);
  }

  float sums[2][4] = {}, own_squares[kTokenTiles] = {};
#pragma unroll 1
  for (int column = 0; column < p.depth - warp_column; column += kRoundColumns) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) {
        Packed<T, 8>& x = steps[step].x[tile];
        if constexpr (kNormsFirst)
          x = pack<T>(x.floats() * inverse_rms[tile] * steps[step].norm_weight.floats());
        if constexpr (kNormsLast) {
          own_squares[tile] += sum_of_squares(x.floats());
          x = rounded_product(x, steps[step].norm_weight);
        }
      }
      steps[step].multiply(sums);
      load(step, column + kRoundColumns);
    }
  }

#pragma unroll
  for (int tile = 0; tile < kTokenTiles; ++tile) {
    reinterpret_cast<float4*>(partial_sums[warp][8 * tile + own_row])[lane % 4] = {
        sums[0][2 * tile], sums[1][2 * tile], sums[0][2 * tile + 1], sums[1][2 * tile + 1]};
    if constexpr (kNormsLast) {
      const float of_token = warp_sum(own_squares[tile], 4);
      if (lane % 4 == 0) squares[8 * tile + own_row][warp] = of_token;
    }
  }
  __syncthreads();
  if (out_token >= p.tokens) return;
  Floats<2> total{};
#pragma unroll
  for (const auto& of_warp : partial_sums) {
    const float2 part = of_warp[out_token][out_row];
    total = total + Floats<2>{part.x, part.y};
  }
  epilogue.finish(kNormsLast ? total * inverse_rms_of(out_token, kWarps) : total);
}

template <class T, class Tiles>
Status launch_gemv(const StepParams& p, const DeviceFacts& device, Stream stream) {
  int blocks = 0;
  for (int output = 0; output < outputs_of(p); ++output) blocks += gemv_blocks(p, output);
  const LaunchShape shape{dim3(blocks), dim3(Tiles::kWarps * kWarpSize)};
  const uint32_t first_wave = Tiles::kBlocks * device.multiprocessors;
  const Status status = dispatch_bool(p.norm.weight, [&](auto normed) {
    constexpr bool kNormed = decltype(normed)::value;
    return p.tokens <= 8 ? launch<gemv<T, Tiles, 1, kNormed>>(shape, stream, p, first_wave)
                         : launch<gemv<T, Tiles, 2, kNormed>>(shape, stream, p, first_wave);
  });
  if (!status.ok() || !p.append.norms[0].weight) return status;
  const int heads =
      std::max(p.projections[kQueries].features, p.projections[kKeys].features) / p.append.head_size;
  return launch<norm_and_append<T>>(
      {dim3(heads, p.tokens, 3), dim3(round_up(p.append.head_size / 2, kWarpSize))}, stream, p);
}

}  // namespace
}  // namespace ltx::gemm
