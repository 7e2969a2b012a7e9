#pragma once

#include <cuda_fp8.h>

#include "device/vector.cuh"

namespace ltx::ptx {

inline uint16_t to_e4m3_pair(float first, float second) {
  return __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE, __NV_E4M3);
}

inline uint32_t to_saturated_bytes(int a, int b, int c, int d) {
  const auto byte = [](int value) -> uint32_t { return std::clamp(value, 0, 255); };
  return byte(a) | byte(b) << 8 | byte(c) << 16 | byte(d) << 24;
}

inline uint32_t subnormal_fma(float a, float b, float c) {
  const float result = fmaf(a, b, c);
  return std::isnan(result) ? 0x7fffffff : __float_as_uint(result);  // the GPU has one NaN
}

template <class T>
uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  const float2 x = unpack_pair<T>(a), y = unpack_pair<T>(b), z = unpack_pair<T>(c);
  return pack_pair<T>(fmaf(x.x, y.x, z.x), fmaf(x.y, y.y, z.y));
}

}  // namespace ltx::ptx
