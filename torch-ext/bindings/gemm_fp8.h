// The products of gemm.h on e4m3 values with a scale for each row. All else is float16, or else bfloat16.
// A factor that comes without scales is a 16-bit one, and is quantised first.
#pragma once

#include <tuple>

#include "bindings/tensor.h"

namespace ltx::bindings {

Tensor linear_fp8(const Tensor& x, const OptionalTensor& x_scales, const Tensor& weight,
                  const OptionalTensor& weight_scales, const OptionalTensor& bias, int64_t activation,
                  const OptionalTensor& gate, const OptionalTensor& gate_table,
                  const OptionalTensor& residual, bool float16);

std::tuple<Tensor, Tensor, Tensor> linear_qkv_fp8(const Tensor& x, const OptionalTensor& x_scales,
                                                  const Tensor& q_weight, const OptionalTensor& q_scales,
                                                  const OptionalTensor& q_bias, const Tensor& k_weight,
                                                  const OptionalTensor& k_scales,
                                                  const OptionalTensor& k_bias, const Tensor& v_weight,
                                                  const OptionalTensor& v_scales,
                                                  const OptionalTensor& v_bias, bool float16);

Tensor linear_glu_fp8(const Tensor& x, const OptionalTensor& x_scales, const Tensor& gate_weight,
                      const OptionalTensor& gate_scales, const OptionalTensor& gate_bias,
                      const Tensor& up_weight, const OptionalTensor& up_scales, const OptionalTensor& up_bias,
                      int64_t activation, bool float16);

// Returns e4m3 values and their scales.
std::tuple<Tensor, Tensor> linear_to_fp8(const Tensor& x, const OptionalTensor& x_scales,
                                         const OptionalTensor& x_norms, const Tensor& weight,
                                         const OptionalTensor& weight_scales,
                                         const OptionalTensor& weight_norms, const OptionalTensor& bias,
                                         int64_t activation, bool float16);

}  // namespace ltx::bindings
