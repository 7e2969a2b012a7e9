#pragma once

#include "bindings/tensor.h"

namespace ltx::bindings {

// The values, then each row's scale and its L2 norm. INT8 has an empty tensor for those.
using QuantizedRows = std::tuple<Tensor, Tensor, Tensor>;

// Attention and the GEMMs call it too.
QuantizedRows quantize_to(EightBit format, const Tensor& x);

}  // namespace ltx::bindings
