// The CUDA kernels of the row ops. torch_binding.cpp has their schemas.
#pragma once

#include <tuple>

#include "bindings/tensor.h"

namespace ltx::bindings {

using TensorPair = std::tuple<Tensor, Tensor>;

Tensor rmsnorm(const Tensor& x, const OptionalTensor& weight, double eps);
TensorPair add_rmsnorm(const Tensor& x, const Tensor& residual, const OptionalTensor& weight, double eps);
Tensor layernorm(const Tensor& x, const OptionalTensor& weight, const OptionalTensor& bias, double eps);
Tensor adaln(const Tensor& x, const Tensor& scale, const OptionalTensor& scale_table, const Tensor& shift,
             const OptionalTensor& shift_table, const OptionalTensor& weight, double eps, bool centered);
TensorPair add_adaln(const Tensor& x, const Tensor& residual, const OptionalTensor& gate,
                     const OptionalTensor& gate_table, const Tensor& scale, const OptionalTensor& scale_table,
                     const Tensor& shift, const OptionalTensor& shift_table, const OptionalTensor& weight,
                     double eps, bool centered);

Tensor gelu(const Tensor& x, bool tanh);
Tensor geglu(const Tensor& x, bool tanh);
Tensor silu(const Tensor& x);
Tensor swiglu(const Tensor& gate, const Tensor& up);
Tensor gated_add(const Tensor& x, const Tensor& residual, const Tensor& gate, const Tensor& gate_table);

Tensor rope(const Tensor& x, const Tensor& cos, const Tensor& sin, bool interleaved);
TensorPair rope_qk(const Tensor& q, const Tensor& k, const Tensor& cos, const Tensor& sin, bool interleaved);
TensorPair norm_rope_qk(const Tensor& q, const Tensor& k, const OptionalTensor& q_weight,
                        const OptionalTensor& k_weight, const Tensor& cos, const Tensor& sin, double eps,
                        bool interleaved);
Tensor rope_3d(const Tensor& x, int64_t height, int64_t width, const Sizes& axis_dims, double theta);

}  // namespace ltx::bindings
