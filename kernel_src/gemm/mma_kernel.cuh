// GEMM with mma.sync, in 16 bits or INT8. Each warp has 64 x 64 of the tile, and reads the next step's
// fragments under this step's MMAs. Adapters are a further main loop, in 16 bits.
#pragma once

#include "device/dynamic_shared.cuh"
#include "device/shared_tile.cuh"
#include "gemm/staged_epilogue.cuh"
#include "host/launch.cuh"
#include "ptx/pdl.cuh"

namespace ltx::gemm {
// Each arch's source needs kernels of its own, under its own symbols.
namespace {

// P is Params or Int8Params.
template <class T, class Tiles, class P>
class MmaLinear {
 public:
  static constexpr int kThreads = Tiles::kWarps * kWarpSize;

  __device__ __forceinline__ MmaLinear(const P& p, Tile tile) : p(p), tile(tile) {}

  __device__ __forceinline__ void run(bool aligned) const {
    Sums<float> acc = {};
    if constexpr (kIsInt8<P>) {
      Sums<uint32_t> sums = {};
      mainloop<int8_t>(sums, base_operands());
      scale(sums, acc);
    }
    // The halves of a GLU meet different columns of the adapters' x, so each has a pass.
    const int lora_passes = p.lora ? 1 + p.glu : 0;
#pragma unroll 1
    for (int pass = kIsInt8<P> ? 0 : -1; pass < lora_passes; ++pass) {
      mainloop<T>(acc, pass < 0 ? base_operands() : lora_operands(tile.projection_of(p, pass)));
    }
    stage(acc);
    __syncthreads();
    staged().template finish<kThreads>(p, tile, aligned);
  }

 private:
  // A stage is the two halves of the weights, and then x, in panels of 64 rows.
  using Panel = SharedTile<kHalfN, kTileK>;
  static constexpr int kPanels = 2 + Tiles::kTileM / kHalfN, kStageBytes = kPanels * Panel::kBytes;
  static constexpr int kStages = Tiles::kStages, kSteps = kTileK / 16;
  static constexpr int kBlocks = kHalfN / 16;  // of 16 rows, in a panel
  static_assert(kStages * kStageBytes == Tiles::kSharedBytes);

  template <class Sum>
  using Sums = Sum[kBlocks][kHalfN / 2];

  struct Rows {
    const T* data;
    int64_t stride;
    int count;

    __device__ __forceinline__ Rows from(int row) const { return {data + row * stride, stride, count - row}; }
  };

  struct Operands {
    Rows x, weights[2];
    int k;
  };

  struct Fragments {
    uint32_t x[kBlocks][4], weights[kBlocks][4];
  };

  const P& p;
  const Tile tile;
  const int lane = threadIdx.x % kWarpSize;
  const int own_half = threadIdx.x / kWarpSize % 2, own_panel = threadIdx.x / kWarpSize / 2;

  __device__ __forceinline__ Operands base_operands() const {
    const auto weights = [&](int half) {
      const Projection& own = p.projections[tile.projection_of(p, half)];
      return Rows{row_of<T>(own.weight, 0), own.weight.stride, own.n}.from(tile.first_row_of(p, half));
    };
    return {Rows{row_of<T>(p.x, 0), p.x.stride, p.m}.from(tile.m_start), {weights(0), weights(1)}, p.k};
  }

  // A half of another projection gets no rows, which load as zeros.
  __device__ __forceinline__ Operands lora_operands(int projection) const {
    const int rank = p.lora.rank;
    const T* weight = static_cast<const T*>(p.lora.weight);
    for (int i = 0; i < projection; ++i) weight += int64_t{p.projections[i].n} * rank;
    const auto weights = [&](int half) {
      const int rows = tile.projection_of(p, half) == projection ? p.projections[projection].n : 0;
      return Rows{weight, rank, rows}.from(tile.first_row_of(p, half));
    };
    const Rows x{static_cast<const T*>(p.lora.x) + projection * rank, p.count * rank, p.m};
    return {x.from(tile.m_start), {weights(0), weights(1)}, rank};
  }

  // The panels that fall to this step. A K tile past the end is zeros.
  __device__ __forceinline__ static void load(uint32_t stage, const Operands& in, int k_tile, int step) {
    const int columns = max(in.k - k_tile * kTileK, 0);  // a panel compares it as unsigned
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      if (panel * Tiles::kLoadSteps / kPanels != step) continue;
      const Rows rows = panel < 2 ? in.weights[panel % 2] : in.x.from((panel - 2) * kHalfN);
      Panel{stage + panel * Panel::kBytes}.template load<kThreads>(rows.data + k_tile * kTileK, rows.stride,
                                                                   rows.count, columns);
    }
    if (step == kSteps - 1) ptx::cp_async_commit();
  }

  __device__ __forceinline__ void read(Fragments& to, uint32_t stage, int step) const {
    const uint32_t x = Panel{stage + (2 + own_panel) * Panel::kBytes}.address(lane % 16, lane / 16);
    const uint32_t weights =
        Panel{stage + own_half * Panel::kBytes}.address(lane % 8 + lane / 16 * 8, lane / 8 % 2);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      ptx::ldmatrix(to.x[block], Panel::in_block(x, block, step));
      ptx::ldmatrix(to.weights[block], Panel::in_block(weights, block, step));
    }
  }

  template <class Operand, class Sum>
  __device__ __forceinline__ static void multiply(Sums<Sum>& acc, const Fragments& own) {
#pragma unroll
    for (int n = 0; n < 2 * kBlocks; ++n) {
#pragma unroll
      for (int m = 0; m < kBlocks; ++m) {
        ptx::mma<Operand>(&acc[m][4 * n], own.x[m], own.weights[n / 2] + n % 2 * 2);
      }
    }
  }

  // A K tile's last MMAs come after the next tile's barrier, so no warp is without work there.
  template <class Operand, class Sum>
  __device__ __forceinline__ void mainloop(Sums<Sum>& acc, const Operands& in) const {
    const uint32_t first = ptx::shared_address(dynamic_shared<char>());
    const uint32_t last = first + (kStages - 1) * kStageBytes;
#pragma unroll
    for (int i = 0; i < (kStages - 1) * kSteps; ++i) {
      load(first + i / kSteps * kStageBytes, in, i / kSteps, i % kSteps);
    }

    Fragments fragments[2] = {};
    uint32_t full = first, empty = last;
#pragma unroll 1
    for (int k_tile = 0; k_tile * kTileK < in.k; ++k_tile) {
      ptx::cp_async_wait<kStages - 2>();
      __syncthreads();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        read(fragments[step % 2], full, step);
        load(empty, in, k_tile + kStages - 1, step);
        multiply<Operand>(acc, fragments[1 - step % 2]);
      }
      empty = full, full = full == last ? first : full + kStageBytes;
    }
    multiply<Operand>(acc, fragments[1]);
    ptx::cp_async_wait<0>();
    __syncthreads();
  }

  // A thread has eight rows, and eight pairs of columns.
  __device__ __forceinline__ int own_row(int i) const { return own_panel * kHalfN + 8 * i + lane / 4; }
  __device__ __forceinline__ int own_column(int pair) const { return 8 * pair + lane % 4 * 2; }

  __device__ __forceinline__ void scale(const Sums<uint32_t>& sums, Sums<float>& acc) const {
    const int projection = tile.projection_of(p, own_half);
    float row_scales[2 * kBlocks];
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) row_scales[i] = p.x_scales[min(tile.m_start + own_row(i), p.m - 1)];
#pragma unroll
    for (int column = 0; column < kHalfN / 4; ++column) {
      const int n_idx = tile.first_row_of(p, own_half) + own_column(column / 2) + column % 2;
      const float column_scale = p.weight_scales[projection][min(n_idx, p.projections[projection].n - 1)];
#pragma unroll
      for (int i = 0; i < 2 * kBlocks; ++i) {
        const int at = column / 2 * 4 + i % 2 * 2 + column % 2;
        acc[i / 2][at] = static_cast<int32_t>(sums[i / 2][at]) * row_scales[i] * column_scale;
      }
    }
  }

  __device__ __forceinline__ static auto& staged() {
    static_assert(sizeof(StagedTile<T, Tiles::kTileM>) <= Tiles::kSharedBytes);
    return *dynamic_shared<StagedTile<T, Tiles::kTileM>>();
  }

  __device__ __forceinline__ void stage(const Sums<float>& acc) const {
#pragma unroll
    for (int pair = 0; pair < kHalfN / 8; ++pair) {
      const int n_idx = own_column(pair);
      const float2 bias{bias_of<T>(p, tile, own_half, n_idx), bias_of<T>(p, tile, own_half, n_idx + 1)};
#pragma unroll
      for (int i = 0; i < 2 * kBlocks; ++i) {
        const float* values = &acc[i / 2][4 * pair + i % 2 * 2];
        *reinterpret_cast<uint32_t*>(staged().at(own_row(i), own_half * kHalfN + n_idx)) =
            pack_pair<T>(values[0] + bias.x, values[1] + bias.y);
      }
    }
  }
};

template <class T, class Tiles, class P>
__global__ __launch_bounds__(Tiles::kWarps* kWarpSize) void mma_linear(
    const __grid_constant__ P p, const __grid_constant__ TileScheduler scheduler, const bool aligned) {
  const MmaLinear<T, Tiles, P> block(p, scheduler.tile(p, blockIdx.x));
  ptx::pdl_wait();
  block.run(aligned);
}

template <class T, class Tiles, class P>
Status launch_mma(const P& p, Stream stream) {
  const TileScheduler scheduler(p, Tiles::kTileM, Tiles::kGroupTiles);
  const LaunchShape shape{dim3(scheduler.units()), dim3(Tiles::kWarps * kWarpSize), Tiles::kSharedBytes};
  return launch<mma_linear<T, Tiles, P>>(shape, stream, p, scheduler, has_aligned_outputs(p));
}

template <class T, class P>
Status launch_planned_mma(const P& p, const Plan& plan, Stream stream) {
  Status status{"the plan's tile is not compiled"};
  for_each_mma_tiles([&](auto tiles) {
    if (tiles.kTileM == plan.tile_m && tiles.kStages == plan.stages)
      status = launch_mma<T, decltype(tiles)>(p, stream);
  });
  return status;
}

}  // namespace
}  // namespace ltx::gemm
