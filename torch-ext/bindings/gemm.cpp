#include "bindings/gemm.h"

#include "bindings/product.h"

namespace ltx::bindings {
namespace {

Product fp8_product(const Tensor& x, const Tensor& x_scales, int64_t activation, bool float16) {
  return Product({x, &x_scales}, activation, float16 ? Dtype::kFloat16 : Dtype::kBFloat16);
}

}  // namespace

Tensor linear(const Tensor& x, const Tensor& weight, const OptionalTensor& bias, int64_t activation,
              const OptionalTensor& gate, const OptionalTensor& gate_table, const OptionalTensor& residual,
              int64_t arch) {
  Product product(x, activation);
  Tensor out = product.project({weight}, bias);
  product.run(arch, gate, gate_table, residual);
  return out;
}

std::tuple<Tensor, Tensor, Tensor> linear_qkv(const Tensor& x, const Tensor& q_weight,
                                              const OptionalTensor& q_bias, const Tensor& k_weight,
                                              const OptionalTensor& k_bias, const Tensor& v_weight,
                                              const OptionalTensor& v_bias, int64_t arch) {
  Product product(x, 0);
  Tensor q = product.project({q_weight}, q_bias);
  Tensor k = product.project({k_weight}, k_bias);
  Tensor v = product.project({v_weight}, v_bias);
  product.run(arch);
  return {q, k, v};
}

Tensor linear_glu(const Tensor& x, const Tensor& gate_weight, const OptionalTensor& gate_bias,
                  const Tensor& up_weight, const OptionalTensor& up_bias, int64_t activation, int64_t arch) {
  Product product(x, activation);
  Tensor out = product.project({gate_weight}, gate_bias);
  product.multiply_by({up_weight}, up_bias);
  product.run(arch);
  return out;
}

Tensor linear_fp8(const Tensor& x, const Tensor& x_scales, const Tensor& weight, const Tensor& weight_scales,
                  const OptionalTensor& bias, int64_t activation, const OptionalTensor& gate,
                  const OptionalTensor& gate_table, const OptionalTensor& residual, bool float16) {
  Product product = fp8_product(x, x_scales, activation, float16);
  Tensor out = product.project({weight, &weight_scales}, bias);
  product.run(0, gate, gate_table, residual);
  return out;
}

std::tuple<Tensor, Tensor, Tensor> linear_qkv_fp8(const Tensor& x, const Tensor& x_scales,
                                                  const Tensor& q_weight, const Tensor& q_scales,
                                                  const OptionalTensor& q_bias, const Tensor& k_weight,
                                                  const Tensor& k_scales, const OptionalTensor& k_bias,
                                                  const Tensor& v_weight, const Tensor& v_scales,
                                                  const OptionalTensor& v_bias, bool float16) {
  Product product = fp8_product(x, x_scales, 0, float16);
  Tensor q = product.project({q_weight, &q_scales}, q_bias);
  Tensor k = product.project({k_weight, &k_scales}, k_bias);
  Tensor v = product.project({v_weight, &v_scales}, v_bias);
  product.run(0);
  return {q, k, v};
}

Tensor linear_glu_fp8(const Tensor& x, const Tensor& x_scales, const Tensor& gate_weight,
                      const Tensor& gate_scales, const OptionalTensor& gate_bias, const Tensor& up_weight,
                      const Tensor& up_scales, const OptionalTensor& up_bias, int64_t activation,
                      bool float16) {
  Product product = fp8_product(x, x_scales, activation, float16);
  Tensor out = product.project({gate_weight, &gate_scales}, gate_bias);
  product.multiply_by({up_weight, &up_scales}, up_bias);
  product.run(0);
  return out;
}

std::tuple<Tensor, Tensor> linear_to_fp8(const Tensor& x, const Tensor& x_scales, const Tensor& x_norms,
                                         const Tensor& weight, const Tensor& weight_scales,
                                         const OptionalTensor& bias, const Tensor& reach, int64_t activation,
                                         bool float16) {
  Product product = fp8_product(x, x_scales, activation, float16);
  auto out = product.project_to_fp8({weight, &weight_scales}, bias, x_norms, reach);
  product.run(0);
  return out;
}

}  // namespace ltx::bindings
