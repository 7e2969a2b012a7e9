// The epilogue of the kernels that store without TMA. They leave their tile, with the bias added, in shared
// memory. From there it runs along rows, so global accesses are 16 bytes whatever layout the accumulators
// had.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/tile_scheduler.cuh"

namespace ltx::gemm {

// [m][n]. A row's 16-byte chunks are permuted against bank conflicts.
template <class T, int kTileM>
struct StagedTile {
  static constexpr int kLanes = kVectorLanes<T>;

  Packed<T, kLanes> chunks[kTileM][kTileN / kLanes];

  __device__ __forceinline__ T* at(uint32_t m_idx, uint32_t n_idx) {
    return reinterpret_cast<T*>(&chunks[m_idx][n_idx / kLanes ^ m_idx % 8]) + n_idx % kLanes;
  }

  // By a block of kThreads, after a barrier. `aligned` is has_aligned_outputs(p).
  template <int kThreads>
  __device__ __forceinline__ void finish(const Params& p, const Tile& tile, bool aligned, int rows = kTileM) {
    rows = min(rows, p.m - tile.m_start);
    const bool is_done = p.activation == Activation::kNone && !p.glu && !p.gate && !p.residual;
    if (aligned && is_done) return copy_rows<kThreads>(p, tile, rows);
    aligned ? finish_rows<kThreads, kLanes, 4>(p, tile, rows) : finish_rows<kThreads, 1, 1>(p, tile, rows);
  }

 private:
  template <int kThreads>
  __device__ __forceinline__ void copy_rows(const Params& p, const Tile& tile, int rows) {
    constexpr int kStep = kThreads * kLanes / kTileN;
    const Projection& output = p.projections[tile.output];
    const int own_m = threadIdx.x * kLanes / kTileN, own_n = threadIdx.x * kLanes % kTileN;
    rows = tile.n_start + own_n < output.n ? rows - own_m : 0;
    T* to = static_cast<T*>(output.out) + int64_t{tile.m_start + own_m} * output.n + tile.n_start + own_n;
#pragma unroll
    for (int row = 0; row < kTileM; row += kStep, to += kStep * output.n)
      ptx::store_global(to, *reinterpret_cast<const uint4*>(at(own_m + row, own_n)), row < rows);
  }

  // A thread keeps to N columns, and has the loads of kBatch rows in flight.
  template <int kThreads, int N, int kBatch>
  __device__ __forceinline__ void finish_rows(const Params& p, const Tile& tile, int rows) {
    const Projection& output = p.projections[tile.output];
    const int halving = p.glu;  // a GLU gives half the columns, to threads on twice the rows
    const int own_n = (threadIdx.x * N) & ((kTileN >> halving) - 1);
    const int n_idx = tile.n_start + own_n;
    const int step = (kThreads * N << halving) / kTileN;
    if (n_idx >= output.n) return;

#pragma unroll 1
    for (int first = (threadIdx.x * N << halving) / kTileN; first < rows; first += kBatch * step) {
      GateAndResidual<T, N> extras[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        extras[i].load(p, tile.m_start + min(first + i * step, rows - 1), n_idx);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int m_idx = first + i * step;
        if (m_idx >= rows) break;
        Floats<N> y = load<T, N>(at(m_idx, own_n)).floats();
        with_activation<T>(p.activation, [&](auto activation) { y = map(activation, y); });
        if (p.glu) y = y * load<T, N>(at(m_idx, own_n + kHalfN)).floats();
        store(static_cast<T*>(output.out) + int64_t{tile.m_start + m_idx} * output.n + n_idx,
              pack<T>(extras[i].apply(p, y)));
      }
    }
  }
};

template <class T>
__device__ __forceinline__ float bias_of(const Params& p, const Tile& tile, int half, int row) {
  return bias_of<T>(p.projections[tile.projection_of(p, half)], tile.first_row_of(p, half) + row);
}

}  // namespace ltx::gemm
