// From the projections of one token to attention's inputs: RoPE, and the append to the KV cache.
#pragma once

#include "device/rotary.cuh"
#include "gemm/epilogue.cuh"

namespace ltx::gemm {

constexpr int kQueries = 0, kKeys = 1, kValues = 2;  // the projections

// An element of a head, and its twin `apart` columns later.
template <class T>
struct RotaryPair {
  float2 cos{1.0f, 1.0f}, sin{};
  int length;

  __device__ __forceinline__ void load(const KVAppend& append, int sample, int column, int apart,
                                       bool turns) {
    const auto pair_of = [&](const Matrix& table) {
      return float2{row_of<float>(table, sample)[column], row_of<float>(table, sample)[column + apart]};
    };
    if (turns) cos = pair_of(append.cos), sin = pair_of(append.sin);
    length = append.lengths[sample * append.lengths_stride];
  }

  __device__ __forceinline__ void write(const DecodeParams& p, int projection, int sample, int n_idx,
                                        int apart, float2 pair) const {
    const KVAppend& append = p.append;
    pair = rotate(pair, cos, sin);
    T* to = static_cast<T*>(append.queries) + int64_t{sample} * p.projections[kQueries].n + n_idx;
    if (projection != kQueries) {
      if (length < 1 || length > append.capacity) return;
      const KVCache& cache = projection == kKeys ? append.keys : append.values;
      to = static_cast<T*>(cache.data) + sample * cache.batch_stride + (length - 1) * cache.token_stride +
           n_idx / append.head_dim * cache.head_stride + n_idx % append.head_dim;
    }
    to[0] = static_cast<T>(pair.x);
    to[apart] = static_cast<T>(pair.y);
  }
};

}  // namespace ltx::gemm
