// What follows the product, for every kernel.
//
// A kernel leaves its tile, with the bias added, in shared memory. From there the parts below run along
// rows, so every global access is 16 bytes whatever layout the accumulators had, and in a loop, so
// choosing the parts at run time costs little code.
#pragma once

#include "device/activation.cuh"
#include "gemm/scheduler.cuh"
#include "rowwise/rows.cuh"

namespace ltx::gemm {

// [token][feature]. A row's 16-byte chunks are permuted against bank conflicts.
template <class T, int kTokens>
struct StagedTile {
  static constexpr int kLanes = kVectorLanes<T>;

  Packed<T, kLanes> chunks[kTokens][kTileFeatures / kLanes];

  __device__ __forceinline__ T* at(uint32_t token, uint32_t feature) {
    return reinterpret_cast<T*>(&chunks[token][feature / kLanes ^ token % 8]) + feature % kLanes;
  }
};

template <class T>
__device__ __forceinline__ float bias_of(const Params& p, const Tile& tile, int half, int row) {
  const Projection& projection = p.projections[tile.projection_of(p, half)];
  const int feature = tile.first_row_of(p, half) + row;
  return projection.bias && feature < projection.features
             ? static_cast<float>(static_cast<const T*>(projection.bias)[feature])
             : 0.0f;
}

template <class T, int N>
__device__ __forceinline__ Floats<N> activate(Activation activation, const Floats<N>& values) {
  switch (activation) {
    case Activation::kGelu: return map(Gelu<T>{}, values);
    case Activation::kGeluTanh: return map(GeluTanh<T>{}, values);
    case Activation::kSilu: return map(Silu<T>{}, values);
    default: return values;
  }
}

class Epilogue {
 public:
  explicit Epilogue(const Params& p)
      : narrow_rows_(p.rows), wide_rows_(p.rows), vectorized_(has_vector_epilogue(p)) {}

  // Asks L2 for the tile's residual, which the product's duration then hides.
  template <class T, int kTokens, int kThreads>
  __device__ __forceinline__ void prefetch(const Params& p, const Tile& tile, int thread) const {
    if (!p.residual || !vectorized_) return;
#pragma unroll 1
    for (int line = thread; line < 2 * kTokens; line += kThreads) {
      const int token = tile.first_token + line / 2, feature = tile.first_feature + line % 2 * kHalfFeatures;
      if (token < p.tokens && feature < p.projections[0].features) {
        ptx::prefetch_line_to_l2(rowwise::Row<1>(p.residual, narrow_rows_.index(token)).start +
                                 feature * sizeof(T));
      }
    }
  }

  // By kThreads threads, after a barrier among them.
  template <int kThreads, int kBatch = 4, class T, int kTokens>
  __device__ __forceinline__ void finish(const Params& p, const Tile& tile, StagedTile<T, kTokens>& staged,
                                         int thread) const {
    if (!vectorized_) return finish_rows<kThreads, 1, 1>(p, tile, staged, thread, wide_rows_);
    finish_rows<kThreads, kVectorLanes<T>, kBatch>(p, tile, staged, thread, narrow_rows_);
  }

 private:
  // A thread keeps to N features, and has the loads of kBatch tokens in flight.
  template <int kThreads, int N, int kBatch, class T, int kTokens, class Index>
  __device__ __forceinline__ static void finish_rows(const Params& p, const Tile& tile,
                                                     StagedTile<T, kTokens>& staged, uint32_t thread,
                                                     const rowwise::RowGrid<Index>& rows) {
    using rowwise::Row;
    const Projection& output = p.projections[tile.output];
    const int halving = p.paired;  // a pair gives half as many features, to threads on twice as many tokens
    const int own_feature = (thread * N) & ((kTileFeatures >> halving) - 1);
    const int step = (kThreads * N << halving) / kTileFeatures;
    const int tokens = min(kTokens, p.tokens - tile.first_token);
    if (tile.first_feature + own_feature >= output.features) return;
    const uint32_t vector = static_cast<uint32_t>(tile.first_feature + own_feature) / N;
    const Floats<N> table = p.gate_table ? Row<N>(p.gate_table).template floats<T>(vector) : Floats<N>{};

#pragma unroll 1
    for (int first = (thread * N << halving) / kTileFeatures; first < tokens; first += kBatch * step) {
      Packed<T, N> product[kBatch], gate[kBatch], residual[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        product[i] = load<T, N>(staged.at(min(first + i * step, tokens - 1), own_feature));
      if (p.gate || p.residual) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const auto index = rows.index(tile.first_token + min(first + i * step, tokens - 1));
          if (p.gate) gate[i] = Row<N>(p.gate, index).template packed<T>(vector);
          if (p.residual) residual[i] = Row<N>(p.residual, index).template packed<T>(vector);
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int token = first + i * step;
        if (token >= tokens) break;
        if (p.activation != Activation::kNone || p.paired || p.gate || p.residual) {
          Floats<N> y = activate<T>(p.activation, product[i].floats());
          if (p.paired) y = y * load<T, N>(staged.at(token, own_feature + kHalfFeatures)).floats();
          if (p.gate) y = y * (gate[i].floats() + table);
          if (p.residual) y = y + residual[i].floats();
          product[i] = pack<T>(y);
        }
        store(static_cast<T*>(output.out) + int64_t{tile.first_token + token} * output.features + vector * N,
              product[i]);
      }
    }
  }

  rowwise::RowGrid<uint32_t> narrow_rows_;
  rowwise::RowGrid<uint64_t> wide_rows_;
  bool vectorized_;
};

}  // namespace ltx::gemm
