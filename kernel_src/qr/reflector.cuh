// The scalars of a Householder step, on columns scaled so that no square of theirs leaves fp32's range.
#pragma once

#include <cstdint>

#include "ptx/approx.cuh"

namespace ltx::qr {

// A power of two, which changes no rounding, no reflector and no tau.
struct ColumnScale {
  float factor, inverse;

  // Takes the largest magnitude to 2^32, or as near as a factor with a normal inverse goes.
  __device__ __forceinline__ explicit ColumnScale(float largest) {
    const uint32_t exponent = min(2 * 127 + 32 - (__float_as_uint(largest) >> 23), 253u);
    factor = __uint_as_float(exponent << 23);
    inverse = __uint_as_float((254 - exponent) << 23);
  }
};

// I - tau v v^T takes (alpha, x) to (beta, 0), where v = scale * (head, x) starts with one.
struct Reflector {
  float beta = 0.0f, tau = 0.0f, scale = 0.0f, head = 0.0f;
};

// `tail` is x^T x. As in LAPACK, the reflector of x = 0 is the identity. Here that extends to an x under
// 2^-77 of its column, whose squares are no longer exact enough.
__device__ __forceinline__ Reflector make_reflector(float alpha, float tail) {
  constexpr float kNegligible = 0x1p-90f;
  // With the range known, a Newton step does for the branches of sqrtf and of division.
  const auto refined = [](float estimate, float of) {
    return fmaf(fmaf(-of, estimate, 1.0f), estimate, estimate);
  };
  const float square = fmaf(alpha, alpha, tail), inverse = rsqrtf(square), rough = square * inverse;
  const float norm = fmaf(fmaf(-rough, rough, square), 0.5f * inverse, rough);
  const float beta = -copysignf(norm, alpha), head = alpha - beta;
  float tau = fmaf(fabsf(alpha), refined(inverse, norm), 1.0f), scale = refined(ptx::reciprocal(head), head);
  const bool identity = tail < kNegligible;  // never for a NaN, which has to spread
  return {identity ? alpha : beta, identity ? 0.0f : tau, identity ? 0.0f : scale, identity ? 0.0f : head};
}

}  // namespace ltx::qr
