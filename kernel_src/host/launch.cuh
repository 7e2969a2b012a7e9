#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <atomic>
#include <type_traits>

#include "host/dtype.h"
#include "host/status.h"

namespace ltx {

inline Status to_status(cudaError_t error) {
  if (error == cudaSuccess) return {};
  cudaGetLastError();  // or PyTorch's next check would report it again
  if (error == cudaErrorNoKernelImageForDevice || error == cudaErrorInvalidDeviceFunction) {
    return {kMissingArch};
  }
  return {cudaGetErrorString(error)};
}

struct LaunchShape {
  dim3 grid;
  dim3 block;
  int shared_bytes = 0;         // the same at every launch of a kernel
  unsigned cluster_blocks = 1;  // up to eight, for sm_90 code that has no size of its own
};

struct LaunchObserver {
  virtual void observe(const void* kernel, const cudaLaunchConfig_t& config, void** arguments) = 0;
};

inline thread_local LaunchObserver* launch_observer = nullptr;  // graph.cu sets it

// The arguments have been converted to the kernel's own parameters, whose bytes a graph copies.
template <class... Parameters>
void show_observer(void (*kernel)(Parameters...), const cudaLaunchConfig_t& config,
                   std::remove_cv_t<Parameters>... parameters) {
  void* arguments[] = {&parameters...};
  launch_observer->observe(reinterpret_cast<const void*>(kernel), config, arguments);
}

// Every kernel calls ptx::pdl_wait() before it touches memory that a launch may write, so its launch may
// overlap the tail of the kernel before it.
template <auto kKernel, class... Args>
Status launch(const LaunchShape& shape, Stream stream, const Args&... args) {
  constexpr int kMaxDevices = 128;
  static std::atomic<int> ptx_versions[kMaxDevices];

  int device = 0;
  if (Status status = to_status(cudaGetDevice(&device)); !status.ok()) return status;
  int ptx_version = ptx_versions[device].load(std::memory_order_acquire);
  if (ptx_version == 0) {
    cudaFuncAttributes compiled;
    cudaError_t error = cudaFuncGetAttributes(&compiled, kKernel);
    if (error == cudaSuccess && shape.shared_bytes > 0) {
      error = cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shape.shared_bytes);
    }
    if (error != cudaSuccess) return to_status(error);
    ptx_version = compiled.ptxVersion;
    ptx_versions[device].store(ptx_version, std::memory_order_release);
  }

  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {shape.cluster_blocks, 1, 1};

  cudaLaunchConfig_t config{};
  config.gridDim = shape.grid;
  config.blockDim = shape.block;
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = static_cast<cudaStream_t>(stream);
  config.attrs = attributes;
  // The code's arch decides, not the card's: older PTX run on a new card lacks the wait.
  config.numAttrs = ptx_version < 90 ? 0 : shape.cluster_blocks > 1 ? 2 : 1;
  if (launch_observer) show_observer(kKernel, config, args...);
  return to_status(cudaLaunchKernelEx(&config, kKernel, args...));
}

// The dispatchers below turn a run-time value into the type of `body`'s argument.

template <class Body>
Status dispatch_dtype(Dtype dtype, Body body) {
  switch (dtype) {
    case Dtype::kFloat16: return body(__half{});
    case Dtype::kBFloat16: return body(__nv_bfloat16{});
    default: return body(float{});
  }
}

template <class Body>
Status dispatch_half_dtype(Dtype dtype, Body body) {
  return dtype == Dtype::kFloat16 ? body(__half{}) : body(__nv_bfloat16{});
}

template <class Body>
Status dispatch_bool(bool flag, Body body) {
  return flag ? body(std::true_type{}) : body(std::false_type{});
}

}  // namespace ltx
