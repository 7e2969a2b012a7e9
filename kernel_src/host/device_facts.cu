#include <algorithm>

#include "host/device_facts.h"
#include "host/launch.cuh"

namespace ltx {

int arch_limit() {
#if defined(__CUDA_ARCH_LIST__)
  constexpr int kNewest = std::max({__CUDA_ARCH_LIST__}) / 10;
  return kNewest < 90 ? kNewest : 0;
#else
  return 0;
#endif
}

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
  if (arch_limit() > 0) facts->arch = std::min(facts->arch, arch_limit());
  facts->multiprocessors = attribute(cudaDevAttrMultiProcessorCount);
  facts->l2_bytes = attribute(cudaDevAttrL2CacheSize);
  return to_status(error);
}

}  // namespace ltx
