// MMAs into tensor memory (TMEM), and the ways in and out of it. sm_100a only.
//
// kBlocks is 1, or 2 where the two blocks of a cluster work as one. A kernel keeps to one value.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdint>

#include "ptx/tcgen05_descriptors.h"

namespace ltx::ptx {

// By a whole warp. True in one lane, always the same; ptxas then knows that the branch has a single thread.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// By one whole warp of each block, once. The address of the columns is written to shared memory.
template <int kBlocks>
__device__ __forceinline__ void tmem_alloc(uint32_t result, uint32_t columns) {
  asm volatile(
      "tcgen05.alloc.cta_group::%2.sync.aligned.shared::cta.b32 [%0], %1;\n"
      "tcgen05.relinquish_alloc_permit.cta_group::%2.sync.aligned;"
      :
      : "r"(result), "r"(columns), "n"(kBlocks)
      : "memory");
}

template <int kBlocks>
__device__ __forceinline__ void tmem_dealloc(uint32_t start, uint32_t columns) {
  asm volatile("tcgen05.dealloc.cta_group::%2.sync.aligned.b32 %0, %1;"
               :
               : "r"(start), "r"(columns), "n"(kBlocks)
               : "memory");
}

// A barrier orders accesses to tensor memory only with these on its two sides.
__device__ __forceinline__ void tcgen05_fence_before_sync() {
  asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
}

__device__ __forceinline__ void tcgen05_fence_after_sync() {
  asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
}

// By one thread: acc = a * b + (accumulate ? acc : 0). Of two blocks, each has half the rows of `a` and of
// `acc`, and half the columns of `b`, at the same addresses.
template <int kBlocks>
__device__ __forceinline__ void tcgen05_mma(uint32_t acc, SmemDescriptor a, SmemDescriptor b,
                                            InstrDescriptor shape, bool accumulate) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %4, 0;\n"
      "tcgen05.mma.cta_group::%5.kind::f16 [%0], %1, %2, %3, p; }"
      :
      : "r"(acc), "l"(a.bits()), "l"(b.bits()), "r"(shape.bits()), "r"(int{accumulate}), "n"(kBlocks)
      : "memory");
}

// With `a` in eight columns of tensor memory, two values in each.
template <int kBlocks>
__device__ __forceinline__ void tcgen05_mma(uint32_t acc, uint32_t a, SmemDescriptor b, InstrDescriptor shape,
                                            bool accumulate) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %4, 0;\n"
      "tcgen05.mma.cta_group::%5.kind::f16 [%0], [%1], %2, %3, p; }"
      :
      : "r"(acc), "r"(a), "l"(b.bits()), "r"(shape.bits()), "r"(int{accumulate}), "n"(kBlocks)
      : "memory");
}

// Arrives on the barrier, in each block, once all of this thread's MMAs so far are done. It includes
// tcgen05_fence_before_sync().
template <int kBlocks>
__device__ __forceinline__ void tcgen05_commit(uint32_t barrier) {
  if constexpr (kBlocks == 1) {
    asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];"
                 :
                 : "r"(barrier)
                 : "memory");
  } else {
    asm volatile(
        "tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [%0], %1;"
        :
        : "r"(barrier), "h"(uint16_t{0b11})
        : "memory");
  }
}

// As tma_load, but the barrier may be in the other block of the pair.
__device__ __forceinline__ void tma_load_2sm(uint32_t to, const CUtensorMap& map, int4 at, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.cta_group::2 [%0], "
      "[%1, {%2, %3, %4, %5}], [%6];"
      :
      : "r"(to), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier)
      : "memory");
}

// The rest is by a whole warp, which reaches only the 32 lanes from 32 * (warp % 4) on.

constexpr int kRowPiece = 32;

// clang-format off
#define LTX_EIGHT_OF(KIND, values, i) KIND(values[i]), KIND(values[i + 1]), KIND(values[i + 2]), \
    KIND(values[i + 3]), KIND(values[i + 4]), KIND(values[i + 5]), KIND(values[i + 6]), KIND(values[i + 7])
#define LTX_PIECE_OF(KIND, values) LTX_EIGHT_OF(KIND, values, 0), LTX_EIGHT_OF(KIND, values, 8), \
    LTX_EIGHT_OF(KIND, values, 16), LTX_EIGHT_OF(KIND, values, 24)
#define LTX_PIECE_NAMES "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, " \
    "%17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}"

// 16 lanes by 16 columns, laid out over the warp as wgmma's accumulators are.
__device__ __forceinline__ void tmem_load_fragment(float (&to)[8], uint32_t from) {
  asm volatile("tcgen05.ld.sync.aligned.16x256b.x2.b32 {%0, %1, %2, %3, %4, %5, %6, %7}, [%8];"
               : LTX_EIGHT_OF("=f", to, 0) : "r"(from) : "memory");
}

// A thread moves kRowPiece columns of its own lane.
__device__ __forceinline__ void tmem_load_row(float* to, uint32_t from) {
  asm volatile("tcgen05.ld.sync.aligned.32x32b.x32.b32 " LTX_PIECE_NAMES ", [%32];"
               : LTX_PIECE_OF("=f", to) : "r"(from) : "memory");
}

__device__ __forceinline__ void tmem_store_row(uint32_t to, const float* from) {
  asm volatile("tcgen05.st.sync.aligned.32x32b.x32.b32 [%32], " LTX_PIECE_NAMES ";"
               : : LTX_PIECE_OF("f", from), "r"(to) : "memory");
}

__device__ __forceinline__ void tmem_store_row(uint32_t to, const uint32_t* from) {
  asm volatile("tcgen05.st.sync.aligned.32x32b.x32.b32 [%32], " LTX_PIECE_NAMES ";"
               : : LTX_PIECE_OF("r", from), "r"(to) : "memory");
}

#undef LTX_PIECE_NAMES
#undef LTX_PIECE_OF
#undef LTX_EIGHT_OF
// clang-format on

__device__ __forceinline__ void tmem_wait_load() {
  asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void tmem_wait_store() {
  asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory");
}

}  // namespace ltx::ptx
