// Included before every source: CUDA's keywords, built-in variables and intrinsics, for a host compiler.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <math.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>

#undef __shared__
#undef __grid_constant__
#undef __launch_bounds__
#define __shared__ static  // blocks run one at a time, except in a cluster
#define __grid_constant__
#define __launch_bounds__(...)
#define cudaLaunchKernelEx emulator::launch
#define cudaFuncGetAttributes(attributes, kernel) ((attributes)->ptxVersion = 90, cudaSuccess)
#define cudaFuncSetAttribute(...) cudaSuccess

inline uint3 threadIdx, blockIdx;
inline dim3 blockDim, gridDim;

namespace emulator {

struct Offer {
  alignas(16) char bytes[64];
};

struct TensorMemory {
  uint32_t cells[128][512];
  bool allocated;
};

// Ends the process unless the condition holds.
void require(bool condition, const char* problem);
cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& kernel);
void* dynamic_shared();
int lane();
int block_rank();
TensorMemory& tensor_memory(int rank);
void sync_block();
void cluster_sync();
// For what another warp or block has to bring about. If none does, the process ends.
void wait_until(const std::function<bool()>& condition);
// Addresses of dynamic shared memory, in any block of the cluster. A bad one ends the process.
uint32_t shared_address(const void* pointer);
uint32_t in_block(uint32_t address, int rank);
void* shared_pointer(uint32_t address, size_t bytes);
// The destination is NaNs until this thread finishes its copies. A null `from` gives zeros.
void start_copy(uint32_t to, const void* from, size_t bytes);
void commit_copies();
void finish_copies(int pending_groups);
// What TMA or the tensor cores do for this thread, in its order: at once, or only when no thread can go on.
void in_background(std::function<void()> work);
void wait_for_background();
// Waits for the lanes in `mask`. Their offers can be read until the caller next waits.
const Offer* exchange(unsigned mask, const void* data, size_t bytes);

template <class... Parameters, class... Args>
cudaError_t launch(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...), const Args&... args) {
  return run_grid(*config, [&] { kernel(args...); });
}

template <class To, class From>
To bits_of(const From& from) {
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(to));
  return to;
}

}  // namespace emulator

inline void __syncthreads() {
  emulator::sync_block();
}

inline void __syncwarp(unsigned mask = ~0u) {
  emulator::exchange(mask, &mask, 0);
}

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  const int first = emulator::lane() / width * width;
  return emulator::bits_of<T>(emulator::exchange(mask, &value, sizeof(T))[first + (source & (width - 1))]);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, emulator::lane() ^ distance);
}

inline bool __any_sync(unsigned mask, bool vote) {
  const emulator::Offer* votes = emulator::exchange(mask, &vote, sizeof(vote));
  return std::any_of(votes, votes + 32, [](auto& each) { return each.bytes[0] == 1; });
}

inline uint32_t __ballot_sync(unsigned mask, bool vote) {
  const emulator::Offer* votes = emulator::exchange(mask, &vote, sizeof(vote));
  uint32_t bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= uint32_t{votes[lane].bytes[0] == 1} << lane;
  return bits;
}

inline bool __all_sync(unsigned mask, bool vote) {
  return !__any_sync(mask, !vote);
}

// clang-format off
inline float __uint_as_float(uint32_t x) { return emulator::bits_of<float>(x); }
inline float __int_as_float(int x) { return emulator::bits_of<float>(x); }
inline uint32_t __float_as_uint(float x) { return emulator::bits_of<uint32_t>(x); }
inline int __float_as_int(float x) { return emulator::bits_of<int>(x); }
inline int __popc(uint32_t x) { return __builtin_popcount(x); }
inline int __vimax3_s32(int a, int b, int c) { return std::max({a, b, c}); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fmul_ru(float a, float b) {
  const float nearest = a * b;
  return nearest < double{a} * b ? std::nextafter(nearest, INFINITY) : nearest;
}
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= ((uint64_t{high} << 32 | low) >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}
inline uint32_t __umulhi(uint32_t a, uint32_t b) { return uint64_t{a} * b >> 32; }
inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return static_cast<unsigned __int128>(a) * b >> 64; }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1.0f / sqrtf(x); }
template <class A, class B> auto min(A a, B b) { return std::min<std::common_type_t<A, B>>(a, b); }
template <class A, class B> auto max(A a, B b) { return std::max<std::common_type_t<A, B>>(a, b); }
// clang-format on
