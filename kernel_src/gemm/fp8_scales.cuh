// What an FP8 product adds to the 16-bit one: scales on the way into the epilogue, and on the way out.
//
// A row of an e4m3 output needs one scale, but its largest value is spread over many blocks. So the scale
// comes from a bound that each of them knows beforehand: |activation(x.w + b)| <= |x| |w| + |b|. The
// bound is some tens of times too high, which costs a floating-point format little: e4m3 keeps its full
// precision over a range of 28,000. The next product then needs no scales in its main loop.
#pragma once

#include "device/fp8.cuh"
#include "gemm/epilogue.cuh"

namespace ltx::gemm {

// Of the staged tile, in shared memory.
template <int kTokens>
struct alignas(sizeof(float2)) TokenScales {
  float in[kTokens];
  float inverse_out[kTokens];
};

// A thread's part of a tile's scales. It reads them before the main loop, which hides the wait.
template <int kTokens, int kThreads>
struct Fp8Scales {
  static constexpr int kOwnTokens = ceil_div(kTokens, kThreads);
  static constexpr float kRoundingMargin = 1.25f;  // x and w may each have grown by a sixteenth

  float features[4];
  float in[kOwnTokens], out[kOwnTokens];

  // The thread has this row and the one eight on, in both halves.
  __device__ __forceinline__ void load(const Fp8Params& p, const Tile& tile, int row, int thread) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int projection = tile.projection_of(p, i / 2),
                feature = tile.first_row_of(p, i / 2) + row + i % 2 * 8;
      features[i] = p.weight_scales[projection][min(feature, p.projections[projection].features - 1)];
    }
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      const int token = min(tile.first_token + thread + i * kThreads, p.tokens - 1);
      in[i] = p.x_scales[token];
      out[i] =
          p.out_scales ? fp8_scale(kRoundingMargin * fmaf(p.x_norms[token], p.reach[0], p.reach[1])) : 1.0f;
    }
  }

  __device__ __forceinline__ void share(const Fp8Params& p, const Tile& tile, TokenScales<kTokens>& shared,
                                        int thread) const {
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      const int token = thread + i * kThreads;
      if (token >= kTokens) break;
      shared.in[token] = in[i];
      shared.inverse_out[token] = ptx::reciprocal(out[i]);
      if (p.out_scales && tile.first_feature == 0 && tile.first_token + token < p.tokens) {
        p.out_scales[tile.first_token + token] = out[i];
      }
    }
  }
};

// In place of Epilogue::finish, for an e4m3 output.
template <int kThreads, class T, int kTokens>
__device__ __forceinline__ void finish_quantized(const Fp8Params& p, const Tile& tile,
                                                 StagedTile<T, kTokens>& staged,
                                                 const TokenScales<kTokens>& scales, uint32_t thread) {
  constexpr int kStep = kThreads * kFp8Lanes / kTileFeatures, kBatch = 4;
  const Projection& output = p.projections[0];
  const int own_feature = thread * kFp8Lanes % kTileFeatures;
  const int tokens = min(kTokens, p.tokens - tile.first_token);
  if (tile.first_feature + own_feature >= output.features) return;
  char* own = static_cast<char*>(output.out) + tile.first_feature + own_feature;

#pragma unroll 1
  for (int first = thread * kFp8Lanes / kTileFeatures; first < tokens; first += kBatch * kStep) {
    Packed<T, kFp8Lanes> product[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      product[i] = load<T, kFp8Lanes>(staged.at(min(first + i * kStep, tokens - 1), own_feature));
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int token = first + i * kStep;
      if (token >= tokens) break;
      *reinterpret_cast<uint2*>(own + int64_t{tile.first_token + token} * output.features) =
          pack_fp8(activate<T>(p.activation, product[i].floats()) * scales.inverse_out[token]);
    }
  }
}

}  // namespace ltx::gemm
