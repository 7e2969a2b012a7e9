// From the projections of one token to attention's inputs: RoPE, and the append to the KV cache.
#pragma once

#include "device/reduce.cuh"
#include "device/rotary.cuh"
#include "gemm/epilogue.cuh"
#include "ptx/pdl.cuh"

namespace ltx::gemm {
// Each arch's source needs kernels of its own, under its own symbols.
namespace {

constexpr int kQueries = 0, kKeys = 1, kValues = 2;  // the projections

// An element from the first half of a head, and its twin in the second.
template <class T>
struct RotaryPair {
  T cos[2], sin[2];
  int length;

  __device__ __forceinline__ void load(const KVAppend& append, int sample, int n_idx) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int column = n_idx % append.head_dim + half * append.head_dim / 2;
      cos[half] = row_of<T>(append.cos, sample)[column];
      sin[half] = row_of<T>(append.sin, sample)[column];
    }
    length = append.lengths[sample * append.lengths_stride];
  }

  __device__ __forceinline__ void write(const DecodeParams& p, int projection, int sample, int n_idx,
                                        float2 pair) const {
    const KVAppend& append = p.append;
    if (projection != kValues) pair = rotate(pair, {cos[0], cos[1]}, {sin[0], sin[1]});
    T* to =
        static_cast<T*>(p.projections[kQueries].out) + int64_t{sample} * p.projections[kQueries].n + n_idx;
    if (projection != kQueries) {
      if (length < 1 || length > append.capacity) return;
      const KVCache& cache = projection == kKeys ? append.keys : append.values;
      to = static_cast<T*>(cache.data) + sample * cache.batch_stride + (length - 1) * cache.token_stride +
           n_idx / append.head_dim * cache.head_stride + n_idx % append.head_dim;
    }
    to[0] = static_cast<T>(pair.x);
    to[append.head_dim / 2] = static_cast<T>(pair.y);
  }
};

// No block of the GEMV sees a whole head, so heads with a norm take this kernel after it. The grid
// is (head, sample, projection), and a thread has one pair.
template <class T>
__global__ void norm_and_append(const __grid_constant__ DecodeParams p) {
  const int head_dim = p.append.head_dim, sample = blockIdx.y, projection = blockIdx.z;
  const int column = min(static_cast<int>(threadIdx.x), head_dim / 2 - 1),
            n_idx = blockIdx.x * head_dim + column;
  const bool inside = threadIdx.x < head_dim / 2;
  const Projection& source = p.projections[projection];
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  if (n_idx >= source.n) return;

  const auto pair_at = [&](const void* data, int64_t first) {
    return float2{static_cast<const T*>(data)[first], static_cast<const T*>(data)[first + head_dim / 2]};
  };
  RotaryPair<T> rotary;
  rotary.load(p.append, sample, n_idx);
  float2 pair = pair_at(source.out, int64_t{sample} * source.n + n_idx);
  if (projection != kValues) {
    const Norm& norm = p.append.norms[projection];
    const float2 weight = pair_at(norm.weight, column);
    const float squares = row_sum<0>(inside ? fmaf(pair.x, pair.x, pair.y * pair.y) : 0.0f);
    const float inverse_rms = rsqrtf(squares / head_dim + norm.eps);
    pair = {pair.x * inverse_rms * weight.x, pair.y * inverse_rms * weight.y};
  }
  if (inside) rotary.write(p, projection, sample, n_idx, pair);
}

}  // namespace
}  // namespace ltx::gemm
