#pragma once

#include "host/launch.cuh"

namespace ltx {

// As launch(), in clusters whose size, up to eight, is known only at run time. For code built for sm_90 on.
template <auto kKernel, class... Args>
Status launch_clusters(const LaunchShape& shape, unsigned blocks, Stream stream, const Args&... args) {
  const cudaError_t error =
      cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shape.shared_bytes);
  if (error != cudaSuccess) return to_status(error);

  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeClusterDimension;
  attributes[0].val.clusterDim = {blocks, 1, 1};
  attributes[1].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[1].val.programmaticStreamSerializationAllowed = 1;

  cudaLaunchConfig_t config{shape.grid, shape.block};
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = static_cast<cudaStream_t>(stream);
  config.attrs = attributes;
  config.numAttrs = 2;
  return to_status(cudaLaunchKernelEx(&config, kKernel, args...));
}

}  // namespace ltx
