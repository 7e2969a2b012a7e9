// RoPE and the KV cache append as a kernel of their own, after a GEMM whose epilogue cannot do them.
#include "device/reduce.cuh"
#include "gemm/kv_append.cuh"
#include "gemm/launchers.h"
#include "host/integer.h"
#include "host/launch.cuh"
#include "ptx/pdl.cuh"

namespace ltx::gemm {
namespace {

// The grid is (head, sample, projection), and a thread has one pair.
template <class T>
__global__ void norm_and_append(const __grid_constant__ DecodeParams p) {
  const KVAppend& append = p.append;
  const int head_dim = append.head_dim, sample = blockIdx.y, projection = blockIdx.z;
  const int pair_idx = min(static_cast<int>(threadIdx.x), head_dim / 2 - 1);
  const bool inside = threadIdx.x < head_dim / 2, turns = pair_idx < append.rotary_dim / 2;
  const int column = turns ? pair_idx : pair_idx + append.rotary_dim / 2;
  const int apart = (turns ? append.rotary_dim : head_dim - append.rotary_dim) / 2;
  const int n_idx = blockIdx.x * head_dim + column;
  const Projection& source = p.projections[projection];
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  if (n_idx >= source.n) return;

  const auto pair_at = [&](const void* data, int first) {
    return float2{static_cast<const T*>(data)[first], static_cast<const T*>(data)[first + apart]};
  };
  RotaryPair<T> rotary;
  rotary.load(append, sample, column, apart, turns && projection != kValues);
  const T* row = static_cast<const T*>(source.out) + int64_t{sample} * source.n;
  float2 pair = pair_at(row, n_idx);
  if (projection != kValues && append.norms[0].weight) {
    const Norm& norm = append.norms[projection];
    const float2 weight = pair_at(norm.weight, append.norms_span_heads ? n_idx : column);
    float squares = inside ? fmaf(pair.x, pair.x, pair.y * pair.y) : 0.0f;
    if (append.norms_span_heads) {
      // Every head's block needs all of the row, so the queries cannot be written in place.
      squares = 0.0f;
#pragma unroll 4
      for (int first = threadIdx.x * 8; first < source.n; first += blockDim.x * 8)
        squares += sum_of_squares(load<T, 8>(row + first).floats());
    }
    const int width = append.norms_span_heads ? source.n : head_dim;
    const float inverse_rms = rsqrtf(row_sum<0>(squares) / width + norm.eps);
    pair = {pair.x * inverse_rms * (weight.x + norm.unit_offset),
            pair.y * inverse_rms * (weight.y + norm.unit_offset)};
  }
  if (inside) rotary.write(p, projection, sample, n_idx, apart, pair);
}

}  // namespace

Status launch_append(const DecodeParams& p, Stream stream) {
  const int heads = std::max(p.projections[kQueries].n, p.projections[kKeys].n) / p.append.head_dim;
  const LaunchShape shape{dim3(heads, p.m, 3), dim3(round_up(p.append.head_dim / 2, kWarpSize))};
  return dispatch_half_dtype(
      p.dtype, [&](auto element) { return launch<norm_and_append<decltype(element)>>(shape, stream, p); });
}

}  // namespace ltx::gemm
