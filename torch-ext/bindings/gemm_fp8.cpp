#include "bindings/gemm_fp8.h"

#include "bindings/product.h"

namespace ltx::bindings {
namespace {

class Fp8Product : Product {
 public:
  Fp8Product(const Tensor& x, const Tensor& scales, int64_t activation, bool float16)
      : Product(x, activation, float16 ? Dtype::kFloat16 : Dtype::kBFloat16) {
    scaled_.x_scales = floats_of("x_scales", scales, p_.tokens);
  }

  using Product::gate_and_add;

  Tensor project(const Layer& layer, const Tensor& scales) {
    Tensor out = Product::project(layer);
    add_scales(layer, scales);
    return out;
  }

  // Returns the output's e4m3 values and their scales.
  std::tuple<Tensor, Tensor> project_to_fp8(const Layer& layer, const Tensor& scales, const Tensor& x_norms,
                                            const Tensor& reach) {
    gemm::Projection& projection = add(layer);
    add_scales(layer, scales);
    require(projection.features > 0 && projection.features % 16 == 0, layer.weight_name,
            "must have a multiple of 16 rows");
    Tensor out = allocate_fp8(x_, sizes_);
    Tensor out_scales = allocate(x_, Sizes(sizes_.begin(), sizes_.end() - 1), Dtype::kFloat32);
    projection.out = out.mutable_data_ptr();
    scaled_.out_scales = static_cast<float*>(out_scales.mutable_data_ptr());
    scaled_.x_norms = floats_of("x_norms", x_norms, p_.tokens);
    scaled_.reach = floats_of("reach", reach, 2);
    return {out, out_scales};
  }

  void multiply_by(const Layer& layer, const Tensor& scales) {
    Product::multiply_by(layer);
    add_scales(layer, scales);
  }

  void run() {
    if (!has_work()) return;
    static_cast<gemm::Params&>(scaled_) = p_;
    const DeviceFacts facts = device_.facts(0);
    check("linear_fp8", gemm::linear_fp8 ? gemm::linear_fp8(scaled_, gemm::make_plan(scaled_, facts), facts,
                                                            device_.stream())
                                         : Status{kMissingArch});
  }

 private:
  void add_scales(const Layer& layer, const Tensor& scales) {
    require(sizes_.back() % 8 == 0, layer.weight_name, "must have a multiple of 8 rows");
    scaled_.weight_scales[p_.count - 1] = floats_of("weight_scales", scales, sizes_.back());
  }

  const float* floats_of(const char* name, const Tensor& tensor, int64_t count) const {
    device_.require_here(name, tensor);
    if (dtype_of(name, tensor) != Dtype::kFloat32 || !tensor.is_contiguous() || tensor.numel() != count) {
      fail(name, "must be " + std::to_string(count) + " contiguous float32 values");
    }
    return static_cast<const float*>(tensor.const_data_ptr());
  }

  gemm::Fp8Params scaled_;
};

}  // namespace

Tensor linear_fp8(const Tensor& x, const Tensor& x_scales, const Tensor& weight, const Tensor& weight_scales,
                  const OptionalTensor& bias, int64_t activation, const OptionalTensor& gate,
                  const OptionalTensor& gate_table, const OptionalTensor& residual, bool float16) {
  Fp8Product product(x, x_scales, activation, float16);
  Tensor out = product.project({"weight", weight, "bias", bias}, weight_scales);
  product.gate_and_add(gate, gate_table, residual);
  product.run();
  return out;
}

std::tuple<Tensor, Tensor, Tensor> linear_qkv_fp8(const Tensor& x, const Tensor& x_scales,
                                                  const Tensor& q_weight, const Tensor& q_scales,
                                                  const OptionalTensor& q_bias, const Tensor& k_weight,
                                                  const Tensor& k_scales, const OptionalTensor& k_bias,
                                                  const Tensor& v_weight, const Tensor& v_scales,
                                                  const OptionalTensor& v_bias, bool float16) {
  Fp8Product product(x, x_scales, 0, float16);
  Tensor q = product.project({"q_weight", q_weight, "q_bias", q_bias}, q_scales);
  Tensor k = product.project({"k_weight", k_weight, "k_bias", k_bias}, k_scales);
  Tensor v = product.project({"v_weight", v_weight, "v_bias", v_bias}, v_scales);
  product.run();
  return {q, k, v};
}

Tensor linear_glu_fp8(const Tensor& x, const Tensor& x_scales, const Tensor& gate_weight,
                      const Tensor& gate_scales, const OptionalTensor& gate_bias, const Tensor& up_weight,
                      const Tensor& up_scales, const OptionalTensor& up_bias, int64_t activation,
                      bool float16) {
  Fp8Product product(x, x_scales, activation, float16);
  Tensor out = product.project({"gate_weight", gate_weight, "gate_bias", gate_bias}, gate_scales);
  product.multiply_by({"up_weight", up_weight, "up_bias", up_bias}, up_scales);
  product.run();
  return out;
}

std::tuple<Tensor, Tensor> linear_to_fp8(const Tensor& x, const Tensor& x_scales, const Tensor& x_norms,
                                         const Tensor& weight, const Tensor& weight_scales,
                                         const OptionalTensor& bias, const Tensor& reach, int64_t activation,
                                         bool float16) {
  Fp8Product product(x, x_scales, activation, float16);
  auto out = product.project_to_fp8({"weight", weight, "bias", bias}, weight_scales, x_norms, reach);
  product.run();
  return out;
}

}  // namespace ltx::bindings
