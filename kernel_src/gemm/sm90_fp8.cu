#include "gemm/launchers.h"
#include "gemm/wgmma_kernel.cuh"

namespace ltx::gemm {
namespace {

constexpr int kNormWarps = 8, kBoundsThreads = 1024;

// By one warp.
template <class T>
__device__ __forceinline__ float norm_of_row(const void* matrix, int row, int width) {
  constexpr int kLanes = kVectorLanes<T>;
  const T* values = static_cast<const T*>(matrix) + int64_t{row} * width;
  float squares = 0.0f;
#pragma unroll 4
  for (int column = threadIdx.x * kLanes; column < width; column += kWarpSize * kLanes) {
    squares += sum_of_squares(load<T, kLanes>(values + column).floats());
  }
  return sqrtf(warp_sum(squares));
}

// Those that no quantiser has made: a stored weight's, and an adapter's.
template <class T>
__global__ __launch_bounds__(kNormWarps* kWarpSize) void find_norms(const __grid_constant__ Fp8Params p) {
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  const BoundsWorkspace at(p);
  const int index = at.kFirstNorm + blockIdx.x * kNormWarps + threadIdx.y;
  if (index >= at.end) return;
  const float norm = index >= at.lora_x_norms ? norm_of_row<T>(p.lora.x, index - at.lora_x_norms, p.lora.rank)
                     : index >= at.lora_weight_norms
                         ? norm_of_row<T>(p.lora.weight, index - at.lora_weight_norms, p.lora.rank)
                         : norm_of_row<E4M3>(p.projections[0].weight.data, index - at.kFirstNorm, 2 * p.k);
  if (threadIdx.x == 0) p.bounds[index] = norm;
}

// One block.
template <class T>
__global__ __launch_bounds__(kBoundsThreads) void find_bounds(const __grid_constant__ Fp8Params p) {
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  const BoundsWorkspace at(p);
  const float* weight_norms = p.weight_norms ? p.weight_norms : p.bounds + at.kFirstNorm;
  float largest[at.kFirstNorm] = {};
#pragma unroll 8
  for (int n_idx = threadIdx.x; n_idx < p.projections[0].n; n_idx += kBoundsThreads) {
    largest[at.kWeight] = fmaxf(largest[at.kWeight], weight_norms[n_idx]);
    largest[at.kBias] = fmaxf(largest[at.kBias], fabsf(bias_of<T>(p, 0, n_idx)));
    if (p.lora) largest[at.kLora] = fmaxf(largest[at.kLora], p.bounds[at.lora_weight_norms + n_idx]);
  }
  row_reduce<0, Max>(largest);
#pragma unroll
  for (int i = 0; i < at.kFirstNorm; ++i) {
    if (threadIdx.x == 0) p.bounds[i] = largest[i];
  }
}

template <class T>
Status launch_bounds(const Fp8Params& p, Stream stream) {
  if (const int norms = BoundsWorkspace(p).end - BoundsWorkspace::kFirstNorm; norms > 0) {
    const LaunchShape shape{dim3(ceil_div(norms, kNormWarps)), dim3(kWarpSize, kNormWarps)};
    if (const Status status = launch<find_norms<T>>(shape, stream, p); !status.ok()) return status;
  }
  return launch<find_bounds<T>>({dim3(1), dim3(kBoundsThreads)}, stream, p);
}

}  // namespace

Status launch_sm90_fp8(const Fp8Params& p, const Plan& plan, const DeviceFacts& device, Stream stream) {
  if (has_fp8_output(p)) {
    const Status status = dispatch_half_dtype(
        p.dtype, [&](auto element) { return launch_bounds<decltype(element)>(p, stream); });
    if (!status.ok()) return status;
  }
  return launch_planned_wgmma(p, plan, device, stream);
}

}  // namespace ltx::gemm
