// GEMM in fp32 on the CUDA cores: for fp32, for bf16 on sm_75, and for rows that are not
// 16-byte aligned. A thread has one column of the tile.
#include "gemm/launchers.h"
#include "gemm/staged_epilogue.cuh"
#include "host/launch.cuh"
#include "ptx/pdl.cuh"

namespace ltx::gemm {
namespace {

constexpr int kTileM = SimtTiles::kTileM;
constexpr int kThreads = kTileN;
constexpr int kChunkK = 32;

// To [k][row]. What is past `rows` or K becomes zero.
template <class T, int kRows, int kPitch>
__device__ void load_transposed(float (&to)[kChunkK][kPitch], int to_row, const Params& p, const Matrix& from,
                                int first, int rows, int k_start) {
  const int k = threadIdx.x % kChunkK;
#pragma unroll 4
  for (int row = threadIdx.x / kChunkK; row < kRows; row += kThreads / kChunkK) {
    const bool inside = first + row < rows && k_start + k < p.k;
    to[k][to_row + row] =
        inside
            ? static_cast<float>(static_cast<const T*>(from.data)[(first + row) * from.stride + k_start + k])
            : 0.0f;
  }
}

template <class T>
__global__ __launch_bounds__(kThreads) void simt_linear(const __grid_constant__ Params p,
                                                        const __grid_constant__ TileScheduler scheduler,
                                                        const bool aligned) {
  __shared__ __align__(16) float x[kChunkK][kTileM + 4];
  __shared__ float weights[kChunkK][kTileN + 1];
  __shared__ StagedTile<T, kTileM> staged;
  const Tile tile = scheduler.tile(p, blockIdx.x);
  ptx::pdl_wait();

  Floats<kTileM> acc{};
  for (int k_start = 0; k_start < p.k; k_start += kChunkK) {
    load_transposed<T, kTileM>(x, 0, p, p.x, tile.m_start, p.m, k_start);
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      const Projection& projection = p.projections[tile.projection_of(p, half)];
      load_transposed<T, kHalfN>(weights, half * kHalfN, p, projection.weight, tile.first_row_of(p, half),
                                 projection.n, k_start);
    }
    __syncthreads();
    Floats<kTileM> part{};  // apart from `acc`, which keeps a long K accurate
#pragma unroll 2
    for (int k = 0; k < kChunkK; ++k)
      part = part + load<float, kTileM>(x[k]).floats() * weights[k][threadIdx.x];
    acc = acc + part;
    __syncthreads();
  }

  const float bias = bias_of<T>(p, tile, threadIdx.x / kHalfN, threadIdx.x % kHalfN);
#pragma unroll
  for (int m_idx = 0; m_idx < kTileM; ++m_idx)
    *staged.at(m_idx, threadIdx.x) = static_cast<T>(acc[m_idx] + bias);
  __syncthreads();
  staged.template finish<kThreads>(p, tile, aligned);
}

}  // namespace

Status launch_simt(const DecodeParams& p, const Plan&, const DeviceFacts&, Stream stream) {
  const TileScheduler scheduler(p, kTileM, SimtTiles::kGroupTiles);
  return dispatch_dtype(p.dtype, [&](auto element) {
    return launch<simt_linear<decltype(element)>>({dim3(scheduler.units()), dim3(kThreads)}, stream,
                                                  Params(p), scheduler, has_aligned_outputs(p));
  });
}

}  // namespace ltx::gemm
