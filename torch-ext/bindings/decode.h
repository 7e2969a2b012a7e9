// The fused products of a decoding step, for 1 to 16 samples in float16 or bfloat16.
#pragma once

#include "bindings/tensor.h"

namespace ltx::bindings {

Tensor norm_linear_glu(const Tensor& x, const Tensor& norm_weight, double eps, const Tensor& gate_weight,
                       const OptionalTensor& gate_bias, const Tensor& up_weight,
                       const OptionalTensor& up_bias, int64_t activation);

// Returns q, and writes into `keys` and `values`.
Tensor norm_qkv_append(const Tensor& x, const Tensor& norm_weight, double eps, const Tensor& q_weight,
                       const OptionalTensor& q_bias, const Tensor& k_weight, const OptionalTensor& k_bias,
                       const Tensor& v_weight, const OptionalTensor& v_bias,
                       const OptionalTensor& q_norm_weight, const OptionalTensor& k_norm_weight,
                       double head_eps, const Tensor& cos, const Tensor& sin, const Tensor& keys,
                       const Tensor& values, const Tensor& kv_lengths);

}  // namespace ltx::bindings
