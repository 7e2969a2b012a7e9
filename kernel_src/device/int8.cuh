// INT8 has no range for outliers, so both operands of a GEMM are first multiplied by one orthogonal matrix:
// Hadamard blocks along K. Their product stays the same, and an outlier is spread over its block.
#pragma once

#include <cfloat>

#include "device/reduce.cuh"
#include "device/vector.cuh"
#include "ptx/mma.cuh"

namespace ltx {

// The bits of this plus a small integer are the bits of this, plus the integer.
constexpr float kIntegerMagic = 0x1.8p23f;

// For values up to `largest`. It is a normal number, so its inverse is finite and zeros stay zeros.
__device__ __forceinline__ float int8_scale(float largest) {
  return fmaxf(largest * (1.0f / 127.0f), FLT_MIN);
}

// A magnitude that a maximum does not lose. INT8 has no NaN, so a row's scale has to carry it.
__device__ __forceinline__ float nan_to_infinity(float value) {
  return fminf(fabsf(value), INFINITY);
}

__device__ __forceinline__ uint32_t pack_four_int8(const float* values, float inverse_scale) {
  const auto rounded = [&](int i) { return __float_as_uint(fmaf(values[i], inverse_scale, kIntegerMagic)); };
  return __byte_perm(__byte_perm(rounded(0), rounded(1), 0x40), __byte_perm(rounded(2), rounded(3), 0x40),
                     0x5410);
}

// The square root of kRotationBlock, by which `hadamard` lengthens a row.
constexpr float kHadamardGain = 8.0f;

template <int kDistance, int N>
__device__ __forceinline__ void butterflies_in_thread(Floats<N>& x) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (i & kDistance) continue;
    const float first = x[i], second = x[i + kDistance];
    x[i] = first + second, x[i + kDistance] = first - second;
  }
}

template <int kDistance, int N>
__device__ __forceinline__ void butterflies_across_lanes(Floats<N>& x) {
  const float sign = threadIdx.x & kDistance ? -1.0f : 1.0f;
#pragma unroll
  for (float& value : x.values) value = fmaf(value, sign, __shfl_xor_sync(kFullWarp, value, kDistance));
}

// By a whole warp, whose neighbouring lanes hold a block in order. Every result depends on all of its block.
__device__ __forceinline__ Floats<8> hadamard(Floats<8> x) {
  static_assert(kRotationBlock == 8 * 8);
  butterflies_in_thread<1>(x), butterflies_in_thread<2>(x), butterflies_in_thread<4>(x);
  butterflies_across_lanes<1>(x), butterflies_across_lanes<2>(x), butterflies_across_lanes<4>(x);
  return x;
}

// The same in a third of the instructions. A row of an MMA's first operand is every other pair of four lanes,
// and its product with a matrix of signs comes back to those lanes: four of the six stages.
template <class T>
__device__ __forceinline__ Floats<8> hadamard(const Packed<T, 8>& packed) {
  if constexpr (ptx::kHasMma<T>) {
    constexpr uint32_t kOnes = std::is_same_v<T, __half> ? 0x3c003c00 : 0x3f803f80, kSigns = 0x80008000;
    const uint32_t lane = (threadIdx.y * blockDim.x + threadIdx.x) % kWarpSize, column = lane / 4;
    const uint32_t pair = kOnes ^ (__popc(lane % 4 & column / 2) % 2 * kSigns) ^ (column << 31);
    const uint32_t signs[2][2] = {{pair, pair}, {pair, pair ^ kSigns}};
    Floats<8> x{};
    ptx::mma<T>(x.values, packed.words, signs[0]), ptx::mma<T>(x.values + 4, packed.words, signs[1]);
    butterflies_in_thread<2>(x), butterflies_across_lanes<4>(x);
    return x;
  } else {
    return hadamard(packed.floats());
  }
}

}  // namespace ltx
