#pragma once

#include "bindings/tensor.h"

namespace ltx::bindings {

// e4m3 values, then each row's scale and L2 norm.
using QuantizedRows = std::tuple<Tensor, Tensor, Tensor>;

// Attention and the GEMMs call it too.
QuantizedRows quantize(const Tensor& x);

}  // namespace ltx::bindings
