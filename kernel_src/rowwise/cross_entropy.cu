// Cross-entropy from logits of any dtype, a block for each row. Backward needs only the log-sum-exp.
#include <cfloat>

#include "device/activation.cuh"
#include "device/reduce.cuh"
#include "rowwise/rows.cuh"

namespace ltx::rowwise {
namespace {

constexpr int kThreads = 512, kLoadsInFlight = 4;

// Calls body(first column, values) for this thread's vectors of the block's row.
template <class T, int N, class Body>
__device__ __forceinline__ void for_each_vector(const CrossEntropyParams& p, Body body) {
  const T* row = static_cast<const T*>(p.logits) + int64_t{p.classes} * blockIdx.x;
#pragma unroll 1
  for (int first = threadIdx.x * N; first < p.classes; first += kLoadsInFlight * kThreads * N) {
    Packed<T, N> loaded[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i)
      loaded[i] = load<T, N>(row + min(first + i * kThreads * N, p.classes - N));
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (first + i * kThreads * N < p.classes) body(first + i * kThreads * N, loaded[i].floats());
    }
  }
}

// The difference comes first, so that huge logits lose nothing.
__device__ __forceinline__ float exp_below(float value, float top) {
  return ptx::exp2((value - top) * kLog2E);
}

template <class T, int N>
__global__ __launch_bounds__(kThreads) void row_losses(const __grid_constant__ CrossEntropyParams p) {
  __shared__ float2 of_warps[kThreads / kWarpSize];
  pdl_launch_and_wait();
  const int64_t label = p.labels[blockIdx.x];
  if (label == p.ignore_index) {
    if (threadIdx.x == 0) p.losses[blockIdx.x] = p.lse[blockIdx.x] = 0.0f;
    return;
  }
  float top = -FLT_MAX, total = 0.0f;
  for_each_vector<T, N>(p, [&](int, const Floats<N>& values) {
    const float before = top;
#pragma unroll
    for (float value : values.values) top = fmaxf(top, value);
    total = fmaf(total, exp_below(before, top),
                 sum(map([&](float value) { return exp_below(value, top); }, values)));
  });
  const auto merge_warp = [&] {
    const float own = top;
    top = warp_max(own);
    total = warp_sum(total * exp_below(own, top));
  };
  merge_warp();
  if (threadIdx.x % kWarpSize == 0) of_warps[threadIdx.x / kWarpSize] = {top, total};
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return;
  const float2 own = threadIdx.x < kThreads / kWarpSize ? of_warps[threadIdx.x] : float2{-FLT_MAX, 0.0f};
  top = own.x, total = own.y;
  merge_warp();
  if (threadIdx.x > 0) return;
  const T* row = static_cast<const T*>(p.logits) + int64_t{p.classes} * blockIdx.x;
  const float log_total = label >= 0 && label < p.classes ? logf(total) : NAN;
  p.lse[blockIdx.x] = top + log_total;
  p.losses[blockIdx.x] =
      top - static_cast<float>(row[min(max(label, int64_t{0}), int64_t{p.classes - 1})]) + log_total;
}

template <class T, int N>
__global__ __launch_bounds__(kThreads) void logit_gradients(const __grid_constant__ CrossEntropyParams p) {
  pdl_launch_and_wait();
  const int64_t label = p.labels[blockIdx.x];
  T* out = static_cast<T*>(p.grad_logits) + int64_t{p.classes} * blockIdx.x;
  if (label == p.ignore_index) {
    for (int first = threadIdx.x * N; first < p.classes; first += kThreads * N)
      store(out + first, Packed<T, N>{});
    return;
  }
  const float lse = p.lse[blockIdx.x], grad = p.losses[blockIdx.x];
  const int target = label;
  for_each_vector<T, N>(p, [&](int first, Floats<N> values) {
#pragma unroll
    for (int i = 0; i < N; ++i)
      values[i] = grad * (exp_below(values[i], lse) - (first + i == target ? 1.0f : 0.0f));
    store(out + first, pack<T>(values));
  });
}

}  // namespace

Status cross_entropy(const CrossEntropyParams& p, Stream stream) {
  const bool has_vectors =
      p.classes % vector_lanes(p.dtype) == 0 && reinterpret_cast<uintptr_t>(p.logits) % kVectorBytes == 0;
  const LaunchShape shape{dim3(p.rows), dim3(kThreads)};
  return dispatch_dtype(p.dtype, [&](auto element) {
    return dispatch_bool(has_vectors, [&](auto vectorized) {
      using T = decltype(element);
      constexpr int N = decltype(vectorized)::value ? kVectorLanes<T> : 1;
      return p.grad_logits ? launch<logit_gradients<T, N>>(shape, stream, p)
                           : launch<row_losses<T, N>>(shape, stream, p);
    });
  });
}

}  // namespace ltx::rowwise
