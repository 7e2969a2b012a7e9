// GEMMs. `activation` numbers gemm::Activation; an arch other than zero runs the kernels of an older card.
#include "bindings/gemm_call.h"
#include "bindings/library.h"

namespace ltx::bindings {
namespace {

#if defined(CUDA_KERNEL)
Tensor linear(const Tensor& x, const Tensor& weight, const OptionalTensor& bias, int64_t activation,
              const OptionalTensor& gate, const OptionalTensor& gate_table, const OptionalTensor& residual,
              const OptionalTensor& lora_x, const OptionalTensor& lora_weight, int64_t arch) {
  GemmCall call(x, activation);
  Tensor out = call.project({"weight", weight, "bias", bias});
  call.gate_and_add(gate, gate_table, residual);
  call.add_lora(lora_x, lora_weight);
  call.run(arch);
  return out;
}

std::tuple<Tensor, Tensor, Tensor> linear_qkv(const Tensor& x, const Tensor& q_weight,
                                              const OptionalTensor& q_bias, const Tensor& k_weight,
                                              const OptionalTensor& k_bias, const Tensor& v_weight,
                                              const OptionalTensor& v_bias, const OptionalTensor& lora_x,
                                              const OptionalTensor& lora_weight, int64_t arch) {
  GemmCall call(x, 0);
  Tensor q = call.project({"q_weight", q_weight, "q_bias", q_bias});
  Tensor k = call.project({"k_weight", k_weight, "k_bias", k_bias});
  Tensor v = call.project({"v_weight", v_weight, "v_bias", v_bias});
  call.add_lora(lora_x, lora_weight);
  call.run(arch);
  return {q, k, v};
}

TensorPair linear_kv(const Tensor& x, const Tensor& k_weight, const OptionalTensor& k_bias,
                     const Tensor& v_weight, const OptionalTensor& v_bias, const OptionalTensor& lora_x,
                     const OptionalTensor& lora_weight, int64_t arch) {
  GemmCall call(x, 0);
  Tensor k = call.project({"k_weight", k_weight, "k_bias", k_bias});
  Tensor v = call.project({"v_weight", v_weight, "v_bias", v_bias});
  call.add_lora(lora_x, lora_weight);
  call.run(arch);
  return {k, v};
}

Tensor linear_glu(const Tensor& x, const Tensor& gate_weight, const OptionalTensor& gate_bias,
                  const Tensor& up_weight, const OptionalTensor& up_bias, int64_t activation,
                  const OptionalTensor& lora_x, const OptionalTensor& lora_weight, int64_t arch) {
  GemmCall call(x, activation);
  Tensor out = call.project({"gate_weight", gate_weight, "gate_bias", gate_bias});
  call.multiply_by({"up_weight", up_weight, "up_bias", up_bias});
  call.add_lora(lora_x, lora_weight);
  call.run(arch);
  return out;
}
#endif

const Op kOps[] = {
    LTX_CUDA_OP(linear,
                "(Tensor x, Tensor weight, Tensor? bias, int activation, Tensor? gate, Tensor? gate_table, "
                "Tensor? residual, Tensor? lora_x, Tensor? lora_weight, int arch) -> Tensor"),
    LTX_CUDA_OP(linear_qkv,
                "(Tensor x, Tensor q_weight, Tensor? q_bias, Tensor k_weight, Tensor? k_bias, "
                "Tensor v_weight, Tensor? v_bias, Tensor? lora_x, Tensor? lora_weight, int arch) -> (Tensor, "
                "Tensor, Tensor)"),
    LTX_CUDA_OP(linear_kv,
                "(Tensor x, Tensor k_weight, Tensor? k_bias, Tensor v_weight, Tensor? v_bias, Tensor? "
                "lora_x, Tensor? lora_weight, int arch) "
                "-> (Tensor, Tensor)"),
    LTX_CUDA_OP(linear_glu,
                "(Tensor x, Tensor gate_weight, Tensor? gate_bias, Tensor up_weight, Tensor? up_bias, "
                "int activation, Tensor? lora_x, Tensor? lora_weight, int arch) -> Tensor"),
};

}  // namespace
}  // namespace ltx::bindings
