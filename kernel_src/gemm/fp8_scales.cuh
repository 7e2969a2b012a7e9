// The scales of an FP8 product's tokens.
//
// A row of an e4m3 output needs one scale, but its largest value is spread over many blocks. So the scale
// comes from a bound that each of them knows beforehand: |activation(x.w + b)| <= |x| |w| + |b|. The
// bound is some tens of times too high, which costs a floating-point format little: e4m3 keeps its full
// precision over a range of 28,000. The next product then needs no scales in its main loop.
#pragma once

#include "device/fp8.cuh"
#include "device/reduce.cuh"
#include "gemm/scheduler.cuh"
#include "ptx/approx.cuh"

namespace ltx::gemm {

// Of one tile, in shared memory.
template <int kTokens>
struct alignas(sizeof(float2)) TokenScales {
  static constexpr float kRoundingMargin = 1.25f;  // x and w may each have grown by a sixteenth

  float in[kTokens];
  float inverse_out[kTokens];

  // By one warp. The first tile of features also writes the output's scales.
  __device__ __forceinline__ void load(const Fp8Params& p, const Tile& tile) {
    constexpr int kAtOnce = 3;
#pragma unroll 1
    for (int first = threadIdx.x % kWarpSize; first < kTokens; first += kAtOnce * kWarpSize) {
      float scales[kAtOnce], norms[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int token = min(tile.first_token + first + i * kWarpSize, p.tokens - 1);
        scales[i] = p.x_scales[token];
        if (p.out_scales) norms[i] = p.x_norms[token];
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int own = first + i * kWarpSize, token = tile.first_token + own;
        if (own >= kTokens) break;
        in[own] = scales[i];
        if (!p.out_scales) continue;
        const float out = fp8_scale(kRoundingMargin * fmaf(norms[i], p.reach[0], p.reach[1]));
        inverse_out[own] = ptx::reciprocal(out);
        if (tile.first_feature == 0 && token < p.tokens) p.out_scales[token] = out;
      }
    }
  }
};

}  // namespace ltx::gemm
