#pragma once

#include <cstdint>

#include "host/dtype.h"
#include "host/status.h"

namespace ltx {

// What plans know of a GPU. Tests make these up for cards that are not there.
struct DeviceFacts {
  int arch = 0;  // 90 for sm_90
  int multiprocessors = 0;
  int64_t l2_bytes = 0;
};

constexpr bool has_tensor_cores(const DeviceFacts& device, Dtype dtype) {
  return (dtype == Dtype::kFloat16 && device.arch >= 75) || (dtype == Dtype::kBFloat16 && device.arch >= 80);
}

// Of the current device. In the CUDA variant only.
Status get_device_facts(DeviceFacts* facts);

}  // namespace ltx
