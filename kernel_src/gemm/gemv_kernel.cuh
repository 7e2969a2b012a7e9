// GEMV, for an M of up to 16: bound by reading the weights.
//
// Weights go from memory straight into the tensor cores' registers, 16 bytes at a time: a dot product does
// not care in which order K comes, so long as x is read in the same. A block's 16 rows are two groups of
// eight, chosen so that one thread ends up with both values that its epilogue combines: a gate and its
// factor, or the two that RoPE turns.
//
// 8-bit weights are widened in registers, and their scales enter in the epilogue. They take any M, 16 rows to
// a block: neighbouring blocks find the weights in L2.
#pragma once

#include "device/reduce.cuh"
#include "device/widen.cuh"
#include "gemm/kv_append.cuh"
#include "gemm/tiles.h"
#include "host/launch.cuh"
#include "ptx/mma.cuh"
#include "ptx/pdl.cuh"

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
    const int apart = p.glu ? 0 : p.appends_in_gemv() ? p.append.head_dim / 2 : kGroupRows;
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
template <class T, bool kScaled>
class GemvEpilogue {
 public:
  __device__ __forceinline__ GemvEpilogue(const DecodeParams& p, const RowGroups& groups, int m_idx, int row)
      : p(p), groups(groups), m_idx(m_idx), row(row) {}

  __device__ __forceinline__ void load() {
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      const T* from = static_cast<const T*>(groups.projection(p, group).bias);
      if (from) bias[group] = from[groups.n_idx(p, group, row)];
      if (kScaled)
        scales[group] = scale_of(p.weight_scales[p.glu ? group : groups.output], groups.n_idx(p, group, row));
      extras[group].load(p, m_idx, groups.n_idx(p, group, row));
    }
    if (!p.appends_in_gemv()) return;
    const int head_dim = p.append.head_dim;
    rotary.load(p.append, m_idx, groups.n_idx(p, 0, row) % head_dim, head_dim / 2, groups.output != kValues);
  }

  __device__ __forceinline__ void finish(Floats<2> acc, Floats<2> adapted) const {
    acc = (kScaled ? acc * scales : acc) + adapted + Floats<2>{bias[0], bias[1]};
    if (p.appends_in_gemv()) {
      return rotary.write(p, groups.output, m_idx, groups.n_idx(p, 0, row), p.append.head_dim / 2,
                          {acc[0], acc[1]});
    }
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
  Floats<2> scales;
  GateAndResidual<T, 1> extras[2];
  RotaryPair<T> rotary;
};

// A warp's accumulators on their way to the epilogue: [m][row], of both groups.
template <int kTileM>
struct WarpSums {
  float2 pairs[kTileM][kGroupRows];

  __device__ __forceinline__ void store(const float (&acc)[2][4]) {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int tile = 0; tile < kTileM / 8; ++tile) {
      reinterpret_cast<float4*>(pairs[8 * tile + lane / 4])[lane % 4] = {
          acc[0][2 * tile], acc[1][2 * tile], acc[0][2 * tile + 1], acc[1][2 * tile + 1]};
    }
  }

  __device__ __forceinline__ void store_transposed(const float (&acc)[2][4]) {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int i = 0; i < kTileM / 4; ++i)
      pairs[i / 2 * 8 + lane % 4 * 2 + i % 2][lane / 4] = {acc[i / 2][i % 2], acc[i / 2][2 + i % 2]};
  }

  __device__ __forceinline__ Floats<2> at(int m_idx, int row) const {
    return {pairs[m_idx][row].x, pairs[m_idx][row].y};
  }
};

// A thread's share of the main loop. In a step it reads 16 bytes from its row of each group, and the same
// columns of its one or two rows of x.
template <class T, class Tiles, int kMTiles, bool kEightBit>
struct GemvThread {
  static constexpr int kParts = kEightBit ? 2 : 1,
                       kStepK = 32 * kParts;  // a part is a thread's eight columns
  static constexpr int kSteps = Tiles::kSteps, kLoopK = Tiles::kWarps * kSteps * kStepK;
  // x comes from L1, so it is the one to give up registers.
  static constexpr int kInputSteps = kEightBit ? kSteps / 2 / kMTiles : kSteps;
  using Inputs = Packed<T, 8>[kMTiles];

  const DecodeParams& p;
  const int columns;  // from the thread's first to the end
  const T *weight_rows[2], *x_rows[kMTiles];
  Packed<T, 8> weights[kSteps][2];
  Inputs inputs[kInputSteps][kParts];
  // As mma.sync lays them out: [m][n] for each group, or with 8 bits [n][m] for each tile along M.
  float acc[2][4] = {};

  __device__ __forceinline__ static int column_of(int step) {
    return step / kSteps * kLoopK + step % kSteps * kStepK;
  }

  __device__ __forceinline__ void load_weights(int loop_column, int step) {
    const int column = loop_column + column_of(step);
#pragma unroll
    for (int group = 0; group < 2; ++group)
      ptx::load_or_zero<true>(weights[step % kSteps][group].words, weight_rows[group] + column / kParts,
                              column < columns);
  }

  __device__ __forceinline__ void load_inputs(int loop_column, int step) {
    const int column = loop_column + column_of(step);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      Inputs& own = inputs[step % kInputSteps][part];
#pragma unroll
      for (int tile = 0; tile < kMTiles; ++tile)
        ptx::load_or_zero<false>(own[tile].words, x_rows[tile] + column + 8 * part, column < columns);
    }
  }

  __device__ __forceinline__ static void multiply(float (&sums)[4], const Inputs& a, const Packed<T, 8>& b) {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const uint32_t *first = a[0].words, *second = a[kMTiles - 1].words;
      const uint32_t rows[4] = {first[i], second[i], first[i + 1], second[i + 1]};
      ptx::mma<T>(sums, rows, b.words + i);
    }
  }

  // A warp's share of the adapters' up-projections. They do not take the weights' scales.
  __device__ __forceinline__ void project_adapters(float (&sums)[2][4], const RowGroups& groups,
                                                   int m_start) const {
    const int rank = p.lora.rank, lane = threadIdx.x % kWarpSize;
#pragma unroll 1
    for (int first = threadIdx.x - lane; first < rank; first += Tiles::kWarps * kWarpSize) {
      const int column = first + lane % 4 * 8;
      Inputs x[2];
      Packed<T, 8> up[2];
#pragma unroll
      for (int group = 0; group < 2; ++group) {
        const int projection = p.glu ? group : groups.output;
        int64_t n_idx = groups.n_idx(p, group, lane / 4);
        for (int i = 0; i < projection; ++i) n_idx += p.projections[i].n;
        ptx::load_or_zero<true>(up[group].words, static_cast<const T*>(p.lora.weight) + n_idx * rank + column,
                                column < rank);
#pragma unroll
        for (int tile = 0; tile < kMTiles; ++tile) {
          const int64_t row = int64_t{min(m_start + 8 * tile + lane / 4, p.m - 1)} * p.count + projection;
          ptx::load_or_zero<false>(x[group][tile].words,
                                   static_cast<const T*>(p.lora.x) + row * rank + column, column < rank);
        }
      }
#pragma unroll
      for (int group = 0; group < 2; ++group) multiply(sums[group], x[group], up[group]);
    }
  }

  // Widened weights land in any registers, so both groups can be the 16 rows of one MMA.
  template <class Widen>
  __device__ __forceinline__ void multiply_widened(int step, int part, Widen widen) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t first = weights[step][0].words[2 * part + i],
                     second = weights[step][1].words[2 * part + i];
      const uint32_t rows[4] = {widen(first, 0), widen(second, 0), widen(first, 1), widen(second, 1)};
#pragma unroll
      for (int tile = 0; tile < kMTiles; ++tile)
        ptx::mma<T>(acc[tile], rows, inputs[step % kInputSteps][part][tile].words + 2 * i);
    }
  }

  // `widen` takes four bytes and the index of a pair.
  template <class Widen>
  __device__ __forceinline__ void run(int warp_columns, Widen widen) {
#pragma unroll 1
    for (int column = 0; column < warp_columns; column += kLoopK) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        if constexpr (kEightBit) {
#pragma unroll
          for (int part = 0; part < kParts; ++part) multiply_widened(step, part, widen);
        } else {
#pragma unroll
          for (int group = 0; group < 2; ++group) multiply(acc[group], inputs[step][0], weights[step][group]);
        }
        load_weights(column, step + kSteps);
        load_inputs(column, step + kInputSteps);
      }
    }
  }
};

template <class T, class Tiles, int kMTiles, bool kEightBit>
__global__ __launch_bounds__(Tiles::kWarps* kWarpSize,
                             Tiles::kBlocks) void gemv(const __grid_constant__ DecodeParams p,
                                                       const uint32_t first_wave) {
  using Thread = GemvThread<T, Tiles, kMTiles, kEightBit>;
  constexpr int kWarps = Tiles::kWarps, kTileM = 8 * kMTiles, kParts = Thread::kParts;
  static_assert(kWarps * kWarpSize >= kTileM * kGroupRows);
  __shared__ __align__(16) WarpSums<kTileM> warp_acc[kWarps], warp_adapted[kWarps];

  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const int own_row = lane / 4;  // of each group, and of each tile along M
  const uint32_t m_tiles = kEightBit && kMTiles > 1 ? ceil_div(p.m, kTileM) : 1;
  const int m_start = blockIdx.x % m_tiles * kTileM;
  const RowGroups groups(p, blockIdx.x / m_tiles);

  ptx::pdl_launch_dependents();
  if (lane < 2 * kGroupRows / kWarps && blockIdx.x < first_wave) {
    const int row = warp + lane * kWarps;
    ptx::prefetch_to_l2(
        row < kGroupRows ? groups.weights<T>(p, 0, row) : groups.weights<T>(p, 1, row - kGroupRows),
        min(2 * p.k / kParts, Tiles::kPrefetchRowBytes));
  }

  const int warp_column = warp * Thread::kSteps * Thread::kStepK,
            own_column = warp_column + lane % 4 * 8 * kParts;
  const auto own_m = [&](int tile) { return min(m_start + 8 * tile + own_row, p.m - 1); };
  Thread thread{p, p.k - own_column};
#pragma unroll
  for (int group = 0; group < 2; ++group)
    thread.weight_rows[group] = groups.weights<T>(p, group, own_row) + own_column / kParts;
#pragma unroll
  for (int tile = 0; tile < kMTiles; ++tile) thread.x_rows[tile] = row_of<T>(p.x, own_m(tile)) + own_column;

  if (!p.has_settled_weights) ptx::pdl_wait();
#pragma unroll
  for (int step = 0; step < Thread::kSteps; ++step) thread.load_weights(0, step);
  ptx::pdl_wait();
  if (warp * kWarpSize < p.lora.rank) {
    float adapted[2][4] = {};
    thread.project_adapters(adapted, groups, m_start);
    warp_adapted[warp].store(adapted);
  }
#pragma unroll
  for (int step = 0; step < Thread::kInputSteps; ++step) thread.load_inputs(0, step);
  const int out_m = threadIdx.x / kGroupRows, out_row = threadIdx.x % kGroupRows;
  const bool has_output = out_m < min(kTileM, p.m - m_start);
  GemvEpilogue<T, kEightBit> epilogue(p, groups, m_start + out_m, out_row);
  if (has_output) epilogue.load();

  if (kEightBit && p.weight_format == EightBit::kE4M3) {
    thread.run(p.k - warp_column, [](uint32_t bytes, int pair) { return widen_e4m3_pair<T>(bytes, pair); });
  } else {
    thread.run(p.k - warp_column, [](uint32_t bytes, int pair) { return widen_int8_pair<T>(bytes, pair); });
  }

  kEightBit ? warp_acc[warp].store_transposed(thread.acc) : warp_acc[warp].store(thread.acc);
  __syncthreads();
  if (!has_output) return;
  Floats<2> total{}, adapted{};
#pragma unroll
  for (const auto& of_warp : warp_acc) total = total + of_warp.at(out_m, out_row);
#pragma unroll 1
  for (int each = 0; each < min(ceil_div(p.lora.rank, kWarpSize), kWarps); ++each)
    adapted = adapted + warp_adapted[each].at(out_m, out_row);
  epilogue.finish(total, adapted);
}

template <class T, class Tiles>
Status launch_gemv(const DecodeParams& p, const DeviceFacts& device, Stream stream) {
  int blocks = 0;
  for (int output = 0; output < outputs_of(p); ++output) blocks += gemv_blocks(p, output);
  const LaunchShape shape{dim3(blocks * ceil_div(p.m, kMaxGemvM)), dim3(Tiles::kWarps * kWarpSize)};
  const uint32_t first_wave = Tiles::kBlocks * device.multiprocessors;
  return dispatch_bool(p.has_8_bit_weights(), [&](auto eight_bit) {
    constexpr bool kEightBit = decltype(eight_bit)::value;
    return p.m <= 8 ? launch<gemv<T, Tiles, 1, kEightBit>>(shape, stream, p, first_wave)
                    : launch<gemv<T, Tiles, 2, kEightBit>>(shape, stream, p, first_wave);
  });
}

}  // namespace
}  // namespace ltx::gemm
