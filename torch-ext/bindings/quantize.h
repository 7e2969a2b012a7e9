// The ops that write rows in FP8. Each returns e4m3 values, then each row's scale and L2 norm.
#pragma once

#include <tuple>

#include "bindings/tensor.h"

namespace ltx::bindings {

using QuantizedRows = std::tuple<Tensor, Tensor, Tensor>;

QuantizedRows quantize(const Tensor& x);
// As `quantize` of the matrices, one below the other.
QuantizedRows quantize_stack(const std::vector<Tensor>& matrices);
QuantizedRows rmsnorm_fp8(const Tensor& x, const OptionalTensor& weight, double eps);
// The sum comes last.
std::tuple<Tensor, Tensor, Tensor, Tensor> add_rmsnorm_fp8(const Tensor& x, const Tensor& residual,
                                                           const OptionalTensor& weight, double eps);
QuantizedRows adaln_fp8(const Tensor& x, const Tensor& scale, const Tensor& scale_table, const Tensor& shift,
                        const Tensor& shift_table, const OptionalTensor& weight, double eps);

}  // namespace ltx::bindings
