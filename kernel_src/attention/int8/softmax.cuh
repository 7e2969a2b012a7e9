// An online softmax that writes e4m3 weights with no exponential.
//
// An e4m3 byte, read as an integer, is eight times the logarithm of its value, give or take a half. So a
// weight is its score in eighths of an octave, rounded. For the bits of a subnormal float, multiplying by a
// float is integer arithmetic with rounding: one add and one FMA take an integer score to its byte.
#pragma once

#include "attention/softmax.cuh"
#include "device/int8.cuh"
#include "ptx/convert.cuh"

namespace ltx::attention {

class ByteSoftmax {
 public:
  // For a tile with no mask, whose integer scores are below 2^21. Times `factors`, they are in base 2.
  // The caller scales its output by the result.
  template <int N>
  __device__ __forceinline__ RowFactors step(const uint32_t (&scores)[N], RowFactors factors,
                                             uint32_t (&weights)[N / 4]) {
    int tops[2] = {static_cast<int>(scores[0]), static_cast<int>(scores[2])};
#pragma unroll
    for (int i = 0; i < N; i += 2) tops[row_of(i)] = __vimax3_s32(tops[row_of(i)], scores[i], scores[i + 1]);

    RowFactors rescale;
    int origins[2];
    float slopes[2], offsets[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      int top = max(tops[row], __shfl_xor_sync(kFullWarp, tops[row], 1));
      top = max(top, __shfl_xor_sync(kFullWarp, top, 2));
      const float slope = fminf(fmaxf(kPerOctave * factors.rows[row], kLeastSlope), kMostSlope);
      const float tile_max = __fmul_rn(top, slope * (1.0f / kPerOctave));
      rescale.rows[row] = raise(row, tile_max);
      // The FMA can only add whole bytes, so the scores are counted from where the byte is the next whole
      // one. Adding kIntegerMagic rounds sooner than a conversion would.
      const float above = fmaxf(fmaf(tile_max - row_max_[row], kPerOctave, kTopByte + 0.5f), -0.5f);
      const float whole = above + kIntegerMagic, gap = (whole - kIntegerMagic) - above + 0.5f;
      origins[row] = top + integer_of(fmaf(gap, ptx::reciprocal(slope), kIntegerMagic));
      slopes[row] = -slope;
      offsets[row] = __int_as_float(integer_of(whole));
    }
    pack(weights, [&](int i) {
      const int row = row_of(i);
      return ptx::subnormal_fma(__uint_as_float(origins[row] - scores[i]), slopes[row], offsets[row]);
    });
    return rescale;
  }

  // For scores in base 2, of which some may be hidden.
  template <int N>
  __device__ __forceinline__ RowFactors step(const float (&scores)[N], uint32_t (&weights)[N / 4]) {
    float tops[2] = {scores[0], scores[2]};
#pragma unroll
    for (int i = 1; i < N; ++i) tops[row_of(i)] = fmaxf(tops[row_of(i)], scores[i]);
    const RowFactors rescale{{raise(0, warp_max(tops[0], 4)), raise(1, warp_max(tops[1], 4))}};
    pack(weights, [&](int i) {
      return ptx::subnormal_fma(scores[i] - row_max_[row_of(i)], __int_as_float(kPerOctave),
                                __int_as_float(kTopByte));
    });
    return rescale;
  }

 private:
  static constexpr int kPerOctave = 8;
  // 448, the largest. It also lies as far above the true exponential as the bytes do on average.
  static constexpr int kTopByte = 126;
  // They keep a distance from the origin subnormal, and a maximum finite.
  static constexpr float kLeastSlope = 0x1p-22f, kMostSlope = 0x1p100f;

  float row_max_[2] = {-FLT_MAX, -FLT_MAX};

  __device__ __forceinline__ static int integer_of(float plus_magic) {
    return __float_as_int(plus_magic) - __float_as_int(kIntegerMagic);
  }

  __device__ __forceinline__ float raise(int row, float tile_max) {
    const float before = row_max_[row];
    row_max_[row] = fmaxf(before, tile_max);
    return ptx::exp2(before - row_max_[row]);
  }

  // As the A operands of P V. A negative float is a negative integer too, and becomes zero.
  template <int N, class Byte>
  __device__ __forceinline__ static void pack(uint32_t (&weights)[N], Byte byte) {
#pragma unroll
    for (int word = 0; word < N; ++word) {
      const int i = word / 2 * 8 + word % 2 * 2;
      weights[word] = ptx::to_saturated_bytes(byte(i), byte(i + 1), byte(i + 4), byte(i + 5));
    }
  }
};

}  // namespace ltx::attention
