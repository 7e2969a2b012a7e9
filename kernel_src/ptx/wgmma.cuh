// Warpgroup MMAs, and the register budget of a warpgroup. sm_90a only.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace ltx::ptx {

constexpr int kWarpgroupSize = 128;
constexpr int kSwizzleBytes = 128;

template <int kRegisters>
__device__ __forceinline__ void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(kRegisters));
}

// An operand in shared memory, in rows of 128 bytes with TMA's 128-byte swizzle.
struct WgmmaDescriptor {
  uint32_t low;

  // `slab_bytes` leads to the next 64 columns; only a transposed operand has more.
  __device__ __forceinline__ static WgmmaDescriptor at(uint32_t address, uint32_t slab_bytes = 16) {
    return {(address & 0x3ffff) >> 4 | slab_bytes >> 4 << 16};
  }
  __device__ __forceinline__ WgmmaDescriptor operator+(uint32_t bytes) const { return {low + (bytes >> 4)}; }
  __device__ __forceinline__ uint64_t bits() const {
    constexpr uint64_t kEightRows = 8 * kSwizzleBytes >> 4, kSwizzle128 = 1;
    return low | kEightRows << 32 | kSwizzle128 << 62;
  }
};

// Before the first wgmma, and after other code has touched a wgmma's registers.
__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(kPending) : "memory");
}

// A wgmma uses its registers long after it is issued. This keeps the compiler from moving
// other uses of the registers across the point.
template <int N>
__device__ __forceinline__ void fence_operand(float (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(registers[i]) : : "memory");
}

template <int N>
__device__ __forceinline__ void fence_operand(uint32_t (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(registers[i]) : : "memory");
}

// PTX wants every accumulator spelled out: LTX_NAMES_n and LTX_OPERANDS_n do so for n columns.
// clang-format off
#define LTX_EIGHT(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                     "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define LTX_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define LTX_NAMES_32 LTX_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define LTX_NAMES_48 LTX_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define LTX_NAMES_64 LTX_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define LTX_NAMES_80 LTX_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define LTX_NAMES_96 LTX_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define LTX_NAMES_112 LTX_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define LTX_NAMES_128 LTX_NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define LTX_NAMES_144 LTX_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define LTX_NAMES_160 LTX_NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define LTX_NAMES_168 LTX_NAMES_160 ", %80, %81, %82, %83"
#define LTX_NAMES_176 LTX_NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define LTX_NAMES_192 LTX_NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define LTX_NAMES_208 LTX_NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define LTX_OPERANDS_16 LTX_EIGHT(0)
#define LTX_OPERANDS_32 LTX_OPERANDS_16, LTX_EIGHT(8)
#define LTX_OPERANDS_48 LTX_OPERANDS_32, LTX_EIGHT(16)
#define LTX_OPERANDS_64 LTX_OPERANDS_48, LTX_EIGHT(24)
#define LTX_OPERANDS_80 LTX_OPERANDS_64, LTX_EIGHT(32)
#define LTX_OPERANDS_96 LTX_OPERANDS_80, LTX_EIGHT(40)
#define LTX_OPERANDS_112 LTX_OPERANDS_96, LTX_EIGHT(48)
#define LTX_OPERANDS_128 LTX_OPERANDS_112, LTX_EIGHT(56)
#define LTX_OPERANDS_144 LTX_OPERANDS_128, LTX_EIGHT(64)
#define LTX_OPERANDS_160 LTX_OPERANDS_144, LTX_EIGHT(72)
#define LTX_OPERANDS_168 LTX_OPERANDS_160, "+f"(d[80]), "+f"(d[81]), "+f"(d[82]), "+f"(d[83])
#define LTX_OPERANDS_176 LTX_OPERANDS_160, LTX_EIGHT(80)
#define LTX_OPERANDS_192 LTX_OPERANDS_176, LTX_EIGHT(88)
#define LTX_OPERANDS_208 LTX_OPERANDS_192, LTX_EIGHT(96)

#define LTX_ISSUE(N, TYPES, ACCUMULATE, SOURCES, ...)                                              \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #ACCUMULATE ", 0;\n"                             \
               "wgmma.mma_async.sync.aligned.m64n" #N TYPES " {" LTX_NAMES_##N                     \
               "}, " SOURCES "; }" : LTX_OPERANDS_##N : "r"(int{accumulate}), __VA_ARGS__)
#define LTX_ISSUE_FOR_T(N, ...)                                                                    \
  if constexpr (std::is_same_v<T, __half>) LTX_ISSUE(N, "k16.f32.f16.f16", __VA_ARGS__);           \
  else LTX_ISSUE(N, "k16.f32.bf16.bf16", __VA_ARGS__)

// d[64 x N] = a[64 x 16] * b[16 x N] + (accumulate ? d : 0). `a` is in shared memory or in four
// registers. Rows of `b` in memory run along k, or along n if kTransposed. I0... number the inputs.
#define LTX_WGMMA(N, I0, I1, I2, I3, I4, I5, I6)                                                   \
  template <class T, bool kTransposed = false>                                                     \
  __device__ __forceinline__ void wgmma(float (&d)[N / 2], WgmmaDescriptor a, WgmmaDescriptor b,             \
                                        bool accumulate) {                                         \
    LTX_ISSUE_FOR_T(N, I0, "%" #I1 ", %" #I2 ", p, 1, 1, 0, %" #I3,                                \
                    "l"(a.bits()), "l"(b.bits()), "n"(int{kTransposed}));                          \
  }                                                                                                \
  template <class T, bool kTransposed = false>                                                     \
  __device__ __forceinline__ void wgmma(float (&d)[N / 2], const uint32_t* a, WgmmaDescriptor b,        \
                                        bool accumulate) {                                         \
    LTX_ISSUE_FOR_T(N, I0, "{%" #I1 ", %" #I2 ", %" #I3 ", %" #I4 "}, %" #I5 ", p, 1, 1, %" #I6,   \
                    "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits()),                     \
                    "n"(int{kTransposed}));                                                        \
  }                                                                                                \
  /* The same bytes as 32 e4m3 values. Hopper accumulates these in fewer bits than fp32 has. */     \
  __device__ __forceinline__ void wgmma_fp8(float (&d)[N / 2], WgmmaDescriptor a, WgmmaDescriptor b,         \
                                            bool accumulate) {                                     \
    LTX_ISSUE(N, "k32.f32.e4m3.e4m3", I0, "%" #I1 ", %" #I2 ", p, 1, 1",                           \
              "l"(a.bits()), "l"(b.bits()));                                                       \
  }

LTX_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
LTX_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
LTX_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
LTX_WGMMA(144, 72, 73, 74, 75, 76, 77, 78)
LTX_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
LTX_WGMMA(168, 84, 85, 86, 87, 88, 89, 90)
LTX_WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
LTX_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
LTX_WGMMA(208, 104, 105, 106, 107, 108, 109, 110)
// clang-format on

}  // namespace ltx::ptx
