// The CUDA kernels of the row ops' gradients. reference/backward.py says what they compute, and
// ops/gradients.py which inputs they take.
#pragma once

#include "bindings/rowwise.h"

namespace ltx::bindings {

std::tuple<Tensor, Tensor, Tensor> norm_backward(const Tensor& grad, const OptionalTensor& grad_sum,
                                                 const Tensor& x, const OptionalTensor& weight,
                                                 const OptionalTensor& bias, double eps, bool centered,
                                                 int64_t wanted);
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> adaln_backward(
    const Tensor& grad, const OptionalTensor& grad_sum, const Tensor& x, const OptionalTensor& update,
    const OptionalTensor& gate, const OptionalTensor& gate_table, const Tensor& scale,
    const OptionalTensor& scale_table, const Tensor& shift, const OptionalTensor& shift_table,
    const OptionalTensor& weight, double eps, bool centered, int64_t wanted);
std::tuple<Tensor, Tensor, Tensor> gated_add_backward(const Tensor& grad, const OptionalTensor& update,
                                                      const Tensor& gate, const Tensor& gate_table,
                                                      int64_t wanted);

Tensor gelu_backward(const Tensor& grad, const Tensor& x, bool tanh);
Tensor geglu_backward(const Tensor& grad, const Tensor& x, bool tanh);
Tensor silu_backward(const Tensor& grad, const Tensor& x);
TensorPair swiglu_backward(const Tensor& grad, const Tensor& gate, const Tensor& up);

Tensor rope_backward(const Tensor& grad, const Tensor& cos, const Tensor& sin, bool interleaved);
TensorPair rope_qk_backward(const Tensor& grad_q, const Tensor& grad_k, const Tensor& cos, const Tensor& sin,
                            bool interleaved);

}  // namespace ltx::bindings
