#pragma once

namespace ltx::ptx {

inline float flushed(float x) {
  return std::fpclassify(x) == FP_SUBNORMAL ? copysignf(0.0f, x) : x;
}

inline float exp2(float x) {
  return flushed(exp2f(x));
}

inline float reciprocal(float x) {
  return flushed(1.0f / flushed(x));
}

inline float2 cos_sin(float x) {
  return {cosf(x), sinf(x)};
}

}  // namespace ltx::ptx
