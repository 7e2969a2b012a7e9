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

// PTX wants every accumulator spelled out: LTX_NAMES_n and LTX_OPERANDS_n do so for n columns,
// with the constraint C.
// clang-format off
#define LTX_FOUR(C, i) C(d[i]), C(d[i + 1]), C(d[i + 2]), C(d[i + 3])
#define LTX_EIGHT(C, i) LTX_FOUR(C, i), LTX_FOUR(C, i + 4)
#define LTX_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define LTX_NAMES_32 LTX_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define LTX_NAMES_48 LTX_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define LTX_NAMES_64 LTX_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define LTX_NAMES_72 LTX_NAMES_64 ", %32, %33, %34, %35"
#define LTX_NAMES_80 LTX_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define LTX_NAMES_96 LTX_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define LTX_NAMES_112 LTX_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define LTX_NAMES_128 LTX_NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define LTX_NAMES_136 LTX_NAMES_128 ", %64, %65, %66, %67"
#define LTX_NAMES_144 LTX_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define LTX_NAMES_160 LTX_NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define LTX_NAMES_168 LTX_NAMES_160 ", %80, %81, %82, %83"
#define LTX_NAMES_176 LTX_NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define LTX_NAMES_192 LTX_NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define LTX_NAMES_208 LTX_NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define LTX_NAMES_256 LTX_NAMES_208 ", %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, " \
  "%115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define LTX_OPERANDS_16(C) LTX_EIGHT(C, 0)
#define LTX_OPERANDS_32(C) LTX_OPERANDS_16(C), LTX_EIGHT(C, 8)
#define LTX_OPERANDS_48(C) LTX_OPERANDS_32(C), LTX_EIGHT(C, 16)
#define LTX_OPERANDS_64(C) LTX_OPERANDS_48(C), LTX_EIGHT(C, 24)
#define LTX_OPERANDS_72(C) LTX_OPERANDS_64(C), LTX_FOUR(C, 32)
#define LTX_OPERANDS_80(C) LTX_OPERANDS_64(C), LTX_EIGHT(C, 32)
#define LTX_OPERANDS_96(C) LTX_OPERANDS_80(C), LTX_EIGHT(C, 40)
#define LTX_OPERANDS_112(C) LTX_OPERANDS_96(C), LTX_EIGHT(C, 48)
#define LTX_OPERANDS_128(C) LTX_OPERANDS_112(C), LTX_EIGHT(C, 56)
#define LTX_OPERANDS_136(C) LTX_OPERANDS_128(C), LTX_FOUR(C, 64)
#define LTX_OPERANDS_144(C) LTX_OPERANDS_128(C), LTX_EIGHT(C, 64)
#define LTX_OPERANDS_160(C) LTX_OPERANDS_144(C), LTX_EIGHT(C, 72)
#define LTX_OPERANDS_168(C) LTX_OPERANDS_160(C), LTX_FOUR(C, 80)
#define LTX_OPERANDS_176(C) LTX_OPERANDS_160(C), LTX_EIGHT(C, 80)
#define LTX_OPERANDS_192(C) LTX_OPERANDS_176(C), LTX_EIGHT(C, 88)
#define LTX_OPERANDS_208(C) LTX_OPERANDS_192(C), LTX_EIGHT(C, 96)
#define LTX_OPERANDS_256(C) LTX_OPERANDS_208(C), LTX_EIGHT(C, 104), LTX_EIGHT(C, 112), LTX_EIGHT(C, 120)

#define LTX_ISSUE(N, C, TYPES, ACCUMULATE, SOURCES, ...)                                           \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #ACCUMULATE ", 0;\n"                             \
               "wgmma.mma_async.sync.aligned.m64n" #N TYPES " {" LTX_NAMES_##N                     \
               "}, " SOURCES "; }" : LTX_OPERANDS_##N(C) : "r"(int{accumulate}), __VA_ARGS__)
#define LTX_ISSUE_FOR_T(N, ACCUMULATE, SOURCES, TRANSPOSED, ...)                                   \
  if constexpr (std::is_same_v<T, __half>)                                                         \
    LTX_ISSUE(N, "+f", "k16.f32.f16.f16", ACCUMULATE, SOURCES TRANSPOSED, __VA_ARGS__, "n"(int{kTransposed}));   \
  else if constexpr (std::is_same_v<T, __nv_bfloat16>)                                             \
    LTX_ISSUE(N, "+f", "k16.f32.bf16.bf16", ACCUMULATE, SOURCES TRANSPOSED, __VA_ARGS__, "n"(int{kTransposed})); \
  else LTX_ISSUE(N, "+f", "k32.f32.e4m3.e4m3", ACCUMULATE, SOURCES, __VA_ARGS__)
#define LTX_A_IN_MEMORY(I1, I2) "%" #I1 ", %" #I2 ", p"
#define LTX_A_IN_REGISTERS(I1, I2, I3, I4, I5) "{%" #I1 ", %" #I2 ", %" #I3 ", %" #I4 "}, %" #I5 ", p"

// d[64 x N] = a[64 x 16] * b[16 x N] + (accumulate ? d : 0). `a` is in shared memory or in four
// registers. Rows in memory run along k; those of `b` along n if kTransposed, and those of `a` along m if
// kTransposedA. I0... number the inputs.
//
// With E4M3 or int8_t for T, the same bytes are 32 values, and none is transposed. Hopper accumulates e4m3 in
// fewer bits than fp32 has. INT8's `d` holds signed integers, and its N is a multiple of 16.
#define LTX_WGMMA(N, I0, I1, I2, I3, I4, I5, I6)                                                   \
  template <class T, bool kTransposed = false, bool kTransposedA = false>                          \
  __device__ __forceinline__ void wgmma(float (&d)[N / 2], WgmmaDescriptor a, WgmmaDescriptor b,   \
                                        bool accumulate) {                                         \
    LTX_ISSUE_FOR_T(N, I0, LTX_A_IN_MEMORY(I1, I2) ", 1, 1", ", %" #I3 ", %" #I4,                  \
                    "l"(a.bits()), "l"(b.bits()), "n"(int{kTransposedA}));                         \
  }                                                                                                \
  template <class T, bool kTransposed = false>                                                     \
  __device__ __forceinline__ void wgmma(float (&d)[N / 2], const uint32_t* a, WgmmaDescriptor b,   \
                                        bool accumulate) {                                         \
    LTX_ISSUE_FOR_T(N, I0, LTX_A_IN_REGISTERS(I1, I2, I3, I4, I5) ", 1, 1", ", %" #I6,             \
                    "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits()));                    \
  }                                                                                                \
  template <class T>                                                                               \
  __device__ __forceinline__ void wgmma(uint32_t (&d)[N / 2], WgmmaDescriptor a, WgmmaDescriptor b,              \
                                        bool accumulate) {                                         \
    LTX_ISSUE(N, "+r", "k32.s32.s8.s8", I0, LTX_A_IN_MEMORY(I1, I2), "l"(a.bits()), "l"(b.bits()));              \
  }                                                                                                \
  template <class T>                                                                               \
  __device__ __forceinline__ void wgmma(uint32_t (&d)[N / 2], const uint32_t* a, WgmmaDescriptor b,              \
                                        bool accumulate) {                                         \
    LTX_ISSUE(N, "+r", "k32.s32.s8.s8", I0, LTX_A_IN_REGISTERS(I1, I2, I3, I4, I5),                \
              "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits()));                          \
  }

LTX_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
LTX_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
LTX_WGMMA(72, 36, 37, 38, 39, 40, 41, 42)
LTX_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
LTX_WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
LTX_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
LTX_WGMMA(136, 68, 69, 70, 71, 72, 73, 74)
LTX_WGMMA(144, 72, 73, 74, 75, 76, 77, 78)
LTX_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
LTX_WGMMA(168, 84, 85, 86, 87, 88, 89, 90)
LTX_WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
LTX_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
LTX_WGMMA(208, 104, 105, 106, 107, 108, 109, 110)
LTX_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

}  // namespace ltx::ptx
