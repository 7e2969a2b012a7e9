#include "host/device_facts.h"
#include "host/launch.cuh"

namespace ltx {

Status get_device_facts(DeviceFacts* facts) {
  int device = 0;
  cudaError_t error = cudaGetDevice(&device);
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    if (error == cudaSuccess) error = cudaDeviceGetAttribute(&value, which, device);
    return value;
  };
  facts->arch =
      10 * attribute(cudaDevAttrComputeCapabilityMajor) + attribute(cudaDevAttrComputeCapabilityMinor);
  facts->multiprocessors = attribute(cudaDevAttrMultiProcessorCount);
  facts->l2_bytes = attribute(cudaDevAttrL2CacheSize);
  return to_status(error);
}

}  // namespace ltx
