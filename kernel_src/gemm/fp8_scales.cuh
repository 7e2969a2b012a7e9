// The scales of an FP8 GEMM's rows.
//
// A row of an e4m3 output needs one scale, but its largest value is spread over many blocks. So the scale
// comes from a bound that each of them knows beforehand: |activation(x.w + b)| <= |x| |w| + |b|. The
// bound is some tens of times too high, which costs a floating-point format little: e4m3 keeps its full
// precision over a range of 28,000. The next GEMM then needs no scales in its main loop.
#pragma once

#include "device/fp8.cuh"
#include "device/reduce.cuh"
#include "gemm/tile_scheduler.cuh"
#include "ptx/approx.cuh"

namespace ltx::gemm {

// Of one tile, in shared memory.
template <int kTileM>
struct alignas(sizeof(float2)) RowScales {
  static constexpr float kRoundingMargin = 1.25f;  // x and w may each have grown by a sixteenth

  float in[kTileM];
  float inverse_out[kTileM];

  // By one warp. The first tile along N also writes the output's scales.
  __device__ __forceinline__ void load(const Fp8Params& p, const Tile& tile) {
    constexpr int kAtOnce = 3;
#pragma unroll 1
    for (int first = threadIdx.x % kWarpSize; first < kTileM; first += kAtOnce * kWarpSize) {
      float scales[kAtOnce], norms[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int m_idx = min(tile.m_start + first + i * kWarpSize, p.m - 1);
        scales[i] = p.x_scales[m_idx];
        if (p.out_scales) norms[i] = p.x_norms[m_idx];
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int own = first + i * kWarpSize, m_idx = tile.m_start + own;
        if (own >= kTileM) break;
        in[own] = scales[i];
        if (!p.out_scales) continue;
        const float out = fp8_scale(kRoundingMargin * fmaf(norms[i], p.bounds[0], p.bounds[1]));
        inverse_out[own] = ptx::reciprocal(out);
        if (tile.n_start == 0 && m_idx < p.m) p.out_scales[m_idx] = out;
      }
    }
  }
};

}  // namespace ltx::gemm
