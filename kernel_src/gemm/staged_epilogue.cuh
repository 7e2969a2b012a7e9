// The epilogue of the kernels without TMA. They leave their tile, with the bias added, in shared memory.
// From there it runs along rows, so global accesses are 16 bytes whatever layout the sums had.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/scheduler.cuh"

namespace ltx::gemm {

// [token][feature]. A row's 16-byte chunks are permuted against bank conflicts.
template <class T, int kTokens>
struct StagedTile {
  static constexpr int kLanes = kVectorLanes<T>;

  Packed<T, kLanes> chunks[kTokens][kTileFeatures / kLanes];

  __device__ __forceinline__ T* at(uint32_t token, uint32_t feature) {
    return reinterpret_cast<T*>(&chunks[token][feature / kLanes ^ token % 8]) + feature % kLanes;
  }

  // By a block of kThreads, after a barrier. `aligned` is has_aligned_outputs(p).
  template <int kThreads>
  __device__ __forceinline__ void finish(const Params& p, const Tile& tile, bool aligned) {
    aligned ? finish_rows<kThreads, kLanes, 4>(p, tile) : finish_rows<kThreads, 1, 1>(p, tile);
  }

 private:
  // A thread keeps to N features, and has the loads of kBatch tokens in flight.
  template <int kThreads, int N, int kBatch>
  __device__ __forceinline__ void finish_rows(const Params& p, const Tile& tile) {
    const Projection& output = p.projections[tile.output];
    const int halving = p.paired;  // a pair gives half as many features, to threads on twice as many tokens
    const int own_feature = (threadIdx.x * N) & ((kTileFeatures >> halving) - 1);
    const int feature = tile.first_feature + own_feature;
    const int step = (kThreads * N << halving) / kTileFeatures;
    const int tokens = min(kTokens, p.tokens - tile.first_token);
    if (feature >= output.features) return;

#pragma unroll 1
    for (int first = (threadIdx.x * N << halving) / kTileFeatures; first < tokens; first += kBatch * step) {
      GateAndResidual<T, N> extras[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        extras[i].load(p, tile.first_token + min(first + i * step, tokens - 1), feature);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int token = first + i * step;
        if (token >= tokens) break;
        Floats<N> y = load<T, N>(at(token, own_feature)).floats();
        with_activation<T>(p.activation, [&](auto activation) { y = map(activation, y); });
        if (p.paired) y = y * load<T, N>(at(token, own_feature + kHalfFeatures)).floats();
        store(static_cast<T*>(output.out) + int64_t{tile.first_token + token} * output.features + feature,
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
