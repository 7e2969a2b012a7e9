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

// The most that a block may have.
constexpr int max_shared_bytes(const DeviceFacts& device) {
  const int arch = device.arch;
  return (arch < 80 ? 64 : arch == 80 || arch == 87 ? 163 : arch >= 90 && arch < 120 ? 227 : 99) << 10;
}

// A build for one arch before Hopper takes any newer card for that arch, and so runs there from its PTX.
// This is that arch, or zero. Like the next, it is in the CUDA variant only.
int arch_limit();

// Of the current device.
Status get_device_facts(DeviceFacts* facts);

}  // namespace ltx
