// `activation` numbers gemm::Activation. An arch other than zero runs the kernels that an older card would.
#pragma once

#include <tuple>

#include "bindings/tensor.h"

namespace ltx::bindings {

Tensor linear(const Tensor& x, const Tensor& weight, const OptionalTensor& bias, int64_t activation,
              const OptionalTensor& gate, const OptionalTensor& gate_table, const OptionalTensor& residual,
              int64_t arch);

std::tuple<Tensor, Tensor, Tensor> linear_qkv(const Tensor& x, const Tensor& q_weight,
                                              const OptionalTensor& q_bias, const Tensor& k_weight,
                                              const OptionalTensor& k_bias, const Tensor& v_weight,
                                              const OptionalTensor& v_bias, int64_t arch);

std::tuple<Tensor, Tensor> linear_kv(const Tensor& x, const Tensor& k_weight, const OptionalTensor& k_bias,
                                     const Tensor& v_weight, const OptionalTensor& v_bias, int64_t arch);

Tensor linear_glu(const Tensor& x, const Tensor& gate_weight, const OptionalTensor& gate_bias,
                  const Tensor& up_weight, const OptionalTensor& up_bias, int64_t activation, int64_t arch);

// For tests with no GPU; it is in both variants. Returns (kernel, shared bytes, tokens in a unit).
std::tuple<int64_t, int64_t, int64_t> linear_plan(int64_t m, int64_t n, int64_t k, int64_t dtype,
                                                  int64_t arch, int64_t multiprocessors);

}  // namespace ltx::bindings
