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

template <class T, class Tiles, int kTokenTiles, bool kNormed>
__global__ __launch_bounds__(Tiles::kWarps* kWarpSize,
                             Tiles::kBlocks) void gemv(const __grid_constant__ StepParams p) {
  constexpr int kWarps = Tiles::kWarps, kSteps = Tiles::kSteps, kTokens = 8 * kTokenTiles;
  constexpr int kStepColumns = 32, kRoundColumns = kWarps * kSteps * kStepColumns;
  static_assert(kWarps * kWarpSize >= kTokens * kGroupRows);
  __shared__ float squares[kTokens][kWarps];
  __shared__ float2 partial_sums[kWarps][kTokens][kGroupRows];

  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const int own_row = lane / 4;  // of each group, and of each tile of tokens
  const RowGroups groups(p, blockIdx.x);

  // Only as far as L2: the kernel before this one may still be writing the weights.
  ptx::release_next_grid();
  if (Tiles::kPrefetchBytes > 0 && lane == 0) {
#pragma unroll 1
    for (int row = warp; row < 2 * kGroupRows; row += kWarps) {
      const T* from =
          row < kGroupRows ? groups.weights<T>(p, 0, row) : groups.weights<T>(p, 1, row - kGroupRows);
      ptx::prefetch_to_l2(from, min(Tiles::kPrefetchBytes, 2 * p.depth));
    }
  }
  const T* const weights[2] = {groups.weights<T>(p, 0, own_row), groups.weights<T>(p, 1, own_row)};
  ptx::wait_for_prior_grid();

  struct Step {
    uint4 weights[2];
    Packed<T, 8> x[kTokenTiles], norm_weight;
  } steps[kSteps];
  const auto load_step = [&](Step& step, int column) {
    const bool inside = column < p.depth;
    step = {
        {ptx::load_streaming(weights[0] + column, inside), ptx::load_streaming(weights[1] + column, inside)}};
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      const int token = 8 * tile + own_row;
      if (inside && token < p.tokens) step.x[tile] = load<T, 8>(row_of<T>(p.x, token) + column);
    }
    if (kNormed && inside) step.norm_weight = load<T, 8>(static_cast<const T*>(p.norm.weight) + column);
  };
  const int warp_column = warp * kSteps * kStepColumns, own_column = lane % 4 * 8;
#pragma unroll
  for (int i = 0; i < kSteps; ++i) load_step(steps[i], warp_column + own_column + i * kStepColumns);

  const int out_token = threadIdx.x / kGroupRows, out_row = threadIdx.x % kGroupRows;
  GemvEpilogue<T> epilogue(p, groups, out_token, out_row);
  if (out_token < p.tokens) epilogue.load();

  // x is normalised before it is rounded, or fp16 could overflow.
  float inverse_rms[kTokenTiles];
  if constexpr (kNormed) {
    const int shares = max(kWarps >> (32 - __clz(p.tokens - 1)), 1);
    sum_squares<T>(p, shares, squares);
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      float total = 0.0f;
#pragma unroll
      for (int share = 0; share < kWarps; ++share) {
        if (share < shares) total += squares[min(8 * tile + own_row, p.tokens - 1)][share];
      }
      inverse_rms[tile] = rsqrtf(total / p.depth + p.norm.eps);
    }
  }

  float sums[kTokenTiles][4] = {};
#pragma unroll 1
  for (int column = warp_column; column < p.depth; column += kRoundColumns) {
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      const Step& step = steps[i];
      const uint4 upper = step.weights[0], lower = step.weights[1];
      const uint32_t rows[2][4] = {{upper.x, lower.x, upper.y, lower.y},
                                   {upper.z, lower.z, upper.w, lower.w}};
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) {
        Packed<T, 8> x = step.x[tile];
        if constexpr (kNormed) x = pack<T>(x.floats() * inverse_rms[tile] * step.norm_weight.floats());
        ptx::mma<T>(sums[tile], rows[0], x.words);
        ptx::mma<T>(sums[tile], rows[1], x.words + 2);
      }
      load_step(steps[i], column + kRoundColumns + own_column + i * kStepColumns);
    }
  }

#pragma unroll
  for (int i = 0; i < 2 * kTokenTiles; ++i) {
    partial_sums[warp][i / 2 * 8 + lane % 4 * 2 + i % 2][own_row] = {sums[i / 2][i % 2],
                                                                     sums[i / 2][2 + i % 2]};
  }
  __syncthreads();
  if (out_token >= p.tokens) return;
  Floats<2> total{};
#pragma unroll
  for (const auto& of_warp : partial_sums) {
    const float2 part = of_warp[out_token][out_row];
    total = total + Floats<2>{part.x, part.y};
  }
  epilogue.finish(total);
}

template <class T, class Tiles>
Status launch_gemv(const StepParams& p, Stream stream) {
  int blocks = 0;
  for (int output = 0; output < outputs_of(p); ++output) blocks += gemv_blocks(p, output);
  const LaunchShape shape{dim3(blocks), dim3(Tiles::kWarps * kWarpSize)};
  const Status status = dispatch_bool(p.norm.weight, [&](auto normed) {
    constexpr bool kNormed = decltype(normed)::value;
    return p.tokens <= 8 ? launch<gemv<T, Tiles, 1, kNormed>>(shape, stream, p)
                         : launch<gemv<T, Tiles, 2, kNormed>>(shape, stream, p);
  });
  if (!status.ok() || !p.append.norms[0].weight) return status;
  const int heads =
      std::max(p.projections[kQueries].features, p.projections[kKeys].features) / p.append.head_size;
  return launch<norm_and_append<T>>(
      {dim3(heads, p.tokens, 3), dim3(round_up(p.append.head_size / 2, kWarpSize))}, stream, p);
}

}  // namespace
}  // namespace ltx::gemm
