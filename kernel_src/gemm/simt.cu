// The product in fp32 on the CUDA cores: for fp32, for bf16 on sm_75, and for rows that are not
// 16-byte aligned. A thread has one feature for all the tile's tokens.
#include "gemm/launchers.h"
#include "gemm/staged_epilogue.cuh"
#include "host/launch.cuh"
#include "ptx/grid_dependency.cuh"

namespace ltx::gemm {
namespace {

constexpr int kTokens = SimtTiles::kTokens;
constexpr int kThreads = kTileFeatures;
constexpr int kDepth = 32;

// To [k][row]. What is past `rows` or the depth becomes zero.
template <class T, int kRows, int kPitch>
__device__ void load_transposed(float (&to)[kDepth][kPitch], int to_row, const Params& p, const Matrix& from,
                                int first, int rows, int first_k) {
  const int k = threadIdx.x % kDepth;
#pragma unroll 4
  for (int row = threadIdx.x / kDepth; row < kRows; row += kThreads / kDepth) {
    const bool inside = first + row < rows && first_k + k < p.depth;
    to[k][to_row + row] =
        inside
            ? static_cast<float>(static_cast<const T*>(from.data)[(first + row) * from.stride + first_k + k])
            : 0.0f;
  }
}

template <class T>
__global__ __launch_bounds__(kThreads) void simt_linear(const __grid_constant__ Params p,
                                                        const __grid_constant__ Scheduler scheduler,
                                                        const bool aligned) {
  __shared__ __align__(16) float x[kDepth][kTokens + 4];
  __shared__ float weights[kDepth][kTileFeatures + 1];
  __shared__ StagedTile<T, kTokens> staged;
  const Tile tile = scheduler.tile(p, blockIdx.x);
  ptx::wait_for_prior_grid();

  Floats<kTokens> sums{};
  for (int first_k = 0; first_k < p.depth; first_k += kDepth) {
    load_transposed<T, kTokens>(x, 0, p, p.x, tile.first_token, p.tokens, first_k);
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      const Projection& projection = p.projections[tile.projection_of(p, half)];
      load_transposed<T, kHalfFeatures>(weights, half * kHalfFeatures, p, projection.weight,
                                        tile.first_row_of(p, half), projection.features, first_k);
    }
    __syncthreads();
    Floats<kTokens> part{};  // apart from `sums`, which keeps long sums accurate
#pragma unroll 2
    for (int k = 0; k < kDepth; ++k)
      part = part + load<float, kTokens>(x[k]).floats() * weights[k][threadIdx.x];
    sums = sums + part;
    __syncthreads();
  }

  const float bias = bias_of<T>(p, tile, threadIdx.x / kHalfFeatures, threadIdx.x % kHalfFeatures);
#pragma unroll
  for (int token = 0; token < kTokens; ++token)
    *staged.at(token, threadIdx.x) = static_cast<T>(sums[token] + bias);
  __syncthreads();
  staged.template finish<kThreads>(p, tile, aligned);
}

}  // namespace

Status launch_simt(const StepParams& p, const Plan&, const DeviceFacts&, Stream stream) {
  const Scheduler scheduler(p, kTokens, SimtTiles::kGroupTiles);
  return dispatch_dtype(p.dtype, [&](auto element) {
    return launch<simt_linear<decltype(element)>>({dim3(scheduler.units()), dim3(kThreads)}, stream,
                                                  Params(p), scheduler, has_aligned_outputs(p));
  });
}

}  // namespace ltx::gemm
