#pragma once

#include "bindings/tensor.h"

#pragma GCC visibility push(hidden)
namespace ltx::bindings {

using Tensors = std::vector<Tensor>;

// That the adapters each have a scale, and that `counts` shares them out among the layers.
void require_shares(size_t adapters, const std::vector<double>& scales, const Tensors& device_scales,
                    const Sizes& counts, size_t layers);

// The data of one of `device_scales`.
const float* scale_on(const DeviceScope& device, const Tensor& scale);

// See gemm::Lora. Layer i has the next `counts[i]` adapters, and `widths[i]` outputs.
TensorPair pack_lora(const Tensors& downs, const Tensors& ups, const std::vector<double>& scales,
                     const Tensors& device_scales, const Sizes& counts, const Sizes& widths,
                     torch::headeronly::ScalarType dtype);

}  // namespace ltx::bindings
#pragma GCC visibility pop
