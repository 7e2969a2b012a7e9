// Values in registers: `Packed` as they lie in memory, `Floats` for arithmetic.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "host/dtype.h"
#include "ptx/global.cuh"

namespace ltx {

template <class T>
constexpr int kVectorLanes = kVectorBytes / sizeof(T);

template <int N>
struct Floats {
  float values[N];

  __device__ __forceinline__ float& operator[](int i) { return values[i]; }
  __device__ __forceinline__ float operator[](int i) const { return values[i]; }
};

// Applies `function` lane by lane.
template <class Function, int N, class... More>
__device__ __forceinline__ Floats<N> map(Function function, const Floats<N>& first, const More&... more) {
  Floats<N> result;
#pragma unroll
  for (int i = 0; i < N; ++i) result[i] = function(first[i], more[i]...);
  return result;
}

template <int N>
__device__ __forceinline__ Floats<N> operator+(const Floats<N>& a, const Floats<N>& b) {
  return map([](float x, float y) { return x + y; }, a, b);
}

template <int N>
__device__ __forceinline__ Floats<N> operator*(const Floats<N>& a, const Floats<N>& b) {
  return map([](float x, float y) { return x * y; }, a, b);
}

template <int N>
__device__ __forceinline__ Floats<N> operator-(const Floats<N>& a, float b) {
  return map([b](float x) { return x - b; }, a);
}

template <int N>
__device__ __forceinline__ Floats<N> operator*(const Floats<N>& a, float b) {
  return map([b](float x) { return x * b; }, a);
}

template <int N>
__device__ __forceinline__ Floats<N> fma(const Floats<N>& a, const Floats<N>& b, const Floats<N>& c) {
  return map([](float x, float y, float z) { return fmaf(x, y, z); }, a, b, c);
}

template <int N>
__device__ __forceinline__ float sum(const Floats<N>& a) {
  float total = a[0];
#pragma unroll
  for (int i = 1; i < N; ++i) total += a[i];
  return total;
}

template <int N>
__device__ __forceinline__ float sum_of_squares(const Floats<N>& a) {
  float total = a[0] * a[0];
#pragma unroll
  for (int i = 1; i < N; ++i) total = fmaf(a[i], a[i], total);
  return total;
}

template <int N>
__device__ __forceinline__ float amax(const Floats<N>& a) {
  float largest = fabsf(a[0]);
#pragma unroll
  for (int i = 1; i < N; ++i) largest = fmaxf(largest, fabsf(a[i]));
  return largest;
}

// Two 16-bit values in one register, the first in the low half.
template <class T>
__device__ __forceinline__ uint32_t pack_pair(float first, float second) {
  if constexpr (std::is_same_v<T, __half>) {
    const __half2_raw pair = __floats2half2_rn(first, second);
    return pair.x | static_cast<uint32_t>(pair.y) << 16;
  } else {
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(first, second);
    return pair.x | static_cast<uint32_t>(pair.y) << 16;
  }
}

template <class T>
__device__ __forceinline__ float2 unpack_pair(uint32_t word) {
  if constexpr (std::is_same_v<T, __half>) {
    return __half22float2(reinterpret_cast<const __half2&>(word));
  } else {
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000u)};
  }
}

template <class T>
__device__ __forceinline__ float rounded(float value) {
  return static_cast<float>(static_cast<T>(value));
}

// N values of T that move in accesses of up to 16 bytes.
template <class T, int N>
struct alignas(N * sizeof(T) < kVectorBytes ? N * sizeof(T) : kVectorBytes) Packed {
  static constexpr bool kPaired = sizeof(T) == 2 && N > 1;
  std::conditional_t<kPaired, uint32_t, T> words[kPaired ? N / 2 : N];

  __device__ __forceinline__ Floats<N> floats() const {
    Floats<N> result;
#pragma unroll
    for (int i = 0; i < N; i += kPaired ? 2 : 1) {
      if constexpr (kPaired) {
        const float2 pair = unpack_pair<T>(words[i / 2]);
        result[i] = pair.x;
        result[i + 1] = pair.y;
      } else {
        result[i] = static_cast<float>(words[i]);
      }
    }
    return result;
  }
};

template <class T, int N>
__device__ __forceinline__ Packed<T, N> pack(const Floats<N>& values) {
  Packed<T, N> result;
#pragma unroll
  for (int i = 0; i < N; i += Packed<T, N>::kPaired ? 2 : 1) {
    if constexpr (Packed<T, N>::kPaired) {
      result.words[i / 2] = pack_pair<T>(values[i], values[i + 1]);
    } else {
      result.words[i] = static_cast<T>(values[i]);
    }
  }
  return result;
}

template <class T, int N>
__device__ __forceinline__ Packed<T, N> load(const void* address) {
  return *static_cast<const Packed<T, N>*>(address);
}

template <class T, int N>
__device__ __forceinline__ void store(T* address, const Packed<T, N>& values) {
  if constexpr (sizeof(values) == kVectorBytes) {
    ptx::store_global(address, reinterpret_cast<const uint4&>(values));
  } else {
    *reinterpret_cast<Packed<T, N>*>(address) = values;
  }
}

// Where the dtype is known only at run time. It selects instead of branching.
__device__ __forceinline__ float load_float(Dtype dtype, const void* address) {
  const bool wide = dtype == Dtype::kFloat32;
  const uint32_t bits =
      wide ? *static_cast<const uint32_t*>(address) : *static_cast<const uint16_t*>(address);
  return dtype == Dtype::kFloat16 ? unpack_pair<__half>(bits).x : __uint_as_float(bits << (wide ? 0 : 16));
}

__device__ __forceinline__ float scale_of(RowScales scales, uint32_t row) {
  return load_float(scales.dtype,
                    static_cast<const char*>(scales.data) + uint64_t{row} * size_of(scales.dtype));
}

}  // namespace ltx
