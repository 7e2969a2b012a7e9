#pragma once

namespace ltx::ptx {

// One special-function instruction each: within 2 ulp, subnormals flushed to zero.

__device__ __forceinline__ float exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ __forceinline__ float reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// (cos, sin), within 2^-20 absolutely for |x| <= pi and ever worse beyond.
__device__ __forceinline__ float2 cos_sin(float x) {
  float2 y;
  asm("cos.approx.ftz.f32 %0, %1;" : "=f"(y.x) : "f"(x));
  asm("sin.approx.ftz.f32 %0, %1;" : "=f"(y.y) : "f"(x));
  return y;
}

}  // namespace ltx::ptx
