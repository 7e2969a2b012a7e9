// The scales of an 8-bit GEMM's rows on Hopper.
//
// A row of an e4m3 output needs one scale, but its largest value is spread over many blocks. So the scale
// comes from a bound that each of them knows beforehand: |activation(x.w + b)| <= |x| |w| + |b|, with a
// term like the first for an adapter. The bound is some tens of times too high, which costs a floating-point
// format little: e4m3 keeps its full precision over a range of 28,000. The next GEMM then needs no scales in
// its main loop.
#pragma once

#include "device/fp8.cuh"
#include "device/reduce.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/tile_scheduler.cuh"
#include "ptx/approx.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/shared.cuh"

namespace ltx::gemm {

template <class T>
__device__ __forceinline__ float bias_of(const Params& p, int projection, int n_idx) {
  return bias_of<T>(p.projections[projection], n_idx);
}

template <class T>
__device__ __forceinline__ float bias_of(const Fp8Params& p, int projection, int n_idx) {
  if (!p.has_e4m3_bias[projection]) return bias_of<T>(p.projections[projection], n_idx);
  return load<E4M3, 1>(static_cast<const E4M3*>(p.projections[projection].bias) + n_idx).floats()[0];
}

// Of one tile's x, in the shared memory of one consumer warp. They are not tied to the staging tile, because
// an adapter's K tiles come after the scaling, and must not wait for the other consumer's epilogue.
template <int kTileM>
struct alignas(sizeof(float2)) InputScales {
  float rows[kTileM];

  __device__ __forceinline__ void start_loading(const ScaledParams& p, const Tile& tile) {
    __syncwarp();
#pragma unroll
    for (int first = 0; first < kTileM; first += kWarpSize) {
      const int own = first + threadIdx.x % kWarpSize;
      if (own >= kTileM) break;
      ptx::cp_async_word(ptx::shared_address(&rows[own]), p.x_scales + min(tile.m_start + own, p.m - 1),
                         true);
    }
    ptx::cp_async_commit();
  }

  __device__ __forceinline__ const float* wait() const {
    ptx::cp_async_wait<0>();
    __syncwarp();
    return rows;
  }
};

// Of one tile's e4m3 output. They travel with the staging tile.
template <int kTileM>
struct alignas(sizeof(float2)) OutputScales {
  static constexpr float kRoundingMargin = 1.25f;  // x and w may each have grown by a sixteenth

  float inverses[kTileM];

  // By one warp. The first tile along N also writes the scales.
  __device__ __forceinline__ void load(const Fp8Params& p, const Tile& tile) {
    constexpr int kAtOnce = 3;
    const BoundsWorkspace at(p);
#pragma unroll 1
    for (int first = threadIdx.x % kWarpSize; first < kTileM; first += kAtOnce * kWarpSize) {
      float norms[kAtOnce], lora_norms[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int m_idx = min(tile.m_start + first + i * kWarpSize, p.m - 1);
        norms[i] = p.x_norms[m_idx];
        lora_norms[i] = p.lora ? p.bounds[at.lora_x_norms + m_idx] : 0.0f;
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int own = first + i * kWarpSize, m_idx = tile.m_start + own;
        if (own >= kTileM) break;
        const float bound = fmaf(norms[i], p.bounds[at.kWeight], p.bounds[at.kBias]);
        const float scale = fp8_scale(kRoundingMargin * fmaf(lora_norms[i], p.bounds[at.kLora], bound));
        inverses[own] = ptx::reciprocal(scale);
        if (tile.n_start == 0 && m_idx < p.m) p.out_scales[m_idx] = scale;
      }
    }
  }
};

}  // namespace ltx::gemm
