#include "bindings/gemm_fp8.h"

#include "bindings/quantize.h"
#include "bindings/row_layout.h"
#include "gemm/api.h"

namespace ltx::bindings {
namespace {

constexpr int64_t kMaxCount = 1 << 30;  // leaves the kernels' 32-bit sums room

// Gathers a launch. The e4m3 operands come from our own ops, so none needs a copy.
class Fp8Product {
 public:
  Fp8Product(const Tensor& x, const Tensor& scales, int64_t activation, bool float16)
      : device_("x", x), x_(x), sizes_(sizes_of(x)) {
    require(!sizes_.empty(), "x", "must have at least one dimension");
    require(activation >= 0 && activation <= static_cast<int>(gemm::Activation::kSilu), "activation",
            "is unknown");
    require(sizes_.back() > 0 && sizes_.back() % 16 == 0, "x", "must end in a multiple of 16");
    const int64_t tokens = x.numel() / sizes_.back();
    require(tokens <= kMaxCount && sizes_.back() <= kMaxCount, "x",
            "must have at most 2^30 rows and columns");
    p_.tokens = tokens;
    p_.depth = sizes_.back() / 2;
    p_.dtype = float16 ? Dtype::kFloat16 : Dtype::kBFloat16;
    p_.activation = static_cast<gemm::Activation>(activation);
    p_.count = 0;
    p_.x = matrix_of("x", x);
    p_.x_scales = floats_of("x_scales", scales, tokens);
  }

  // Returns the projection's output.
  Tensor project(const Tensor& weight, const Tensor& scales, const OptionalTensor& bias) {
    gemm::Projection& projection = add(weight, scales, bias);
    Tensor out = allocate(x_, sizes_, p_.dtype);
    projection.out = out.mutable_data_ptr();
    return out;
  }

  // Returns the output's e4m3 values and their scales.
  std::tuple<Tensor, Tensor> project_to_fp8(const Tensor& weight, const Tensor& scales,
                                            const OptionalTensor& bias, const Tensor& x_norms,
                                            const Tensor& reach) {
    gemm::Projection& projection = add(weight, scales, bias);
    require(projection.features > 0 && projection.features % 16 == 0, "weight",
            "must have a multiple of 16 rows");
    Tensor out = allocate_fp8(x_, sizes_);
    Tensor out_scales = allocate(x_, Sizes(sizes_.begin(), sizes_.end() - 1), Dtype::kFloat32);
    projection.out = out.mutable_data_ptr();
    p_.out_scales = static_cast<float*>(out_scales.mutable_data_ptr());
    p_.x_norms = floats_of("x_norms", x_norms, p_.tokens);
    p_.reach = floats_of("reach", reach, 2);
    return {out, out_scales};
  }

  void multiply_by(const Tensor& weight, const Tensor& scales, const OptionalTensor& bias) {
    require(add(weight, scales, bias).features == p_.projections[0].features, "up_weight",
            "must have the shape of gate_weight");
    p_.paired = true;
  }

  void run(const OptionalTensor& gate = {}, const OptionalTensor& gate_table = {},
           const OptionalTensor& residual = {}) {
    int64_t features = 0;
    for (int i = 0; i < p_.count; ++i) features += p_.projections[i].features;
    if (p_.tokens == 0 || features == 0) return;
    require(p_.tokens * features <= kMaxCount << 10, "x", "gives an output of more than 2^40 elements");
    for (int i = 0; i < p_.count; ++i)
      require(p_.projections[i].features > 0, "weight", "must have rows if the others do");

    const RowLayout layout(device_, sizes_, RowLayout::Width::kLastDimension,
                           {{"gate", gate, &p_.gate}, {"residual", residual, &p_.residual}});
    describe(device_, {sizes_.back()}, {"gate_table", gate_table, &p_.gate_table});
    p_.rows = layout.shape();
    require_output_dtype("gate", gate);
    require_output_dtype("gate_table", gate_table);
    require_output_dtype("residual", residual);

    const DeviceFacts facts = device_.facts(0);
    check("linear_fp8", gemm::linear_fp8
                            ? gemm::linear_fp8(p_, gemm::make_plan(p_, facts), facts, device_.stream())
                            : Status{kMissingArch});
  }

 private:
  void require_output_dtype(const char* name, const OptionalTensor& tensor) const {
    require(!tensor || dtype_of(name, *tensor) == p_.dtype, name, "must have the dtype of the output");
  }

  gemm::Matrix matrix_of(const char* name, const Tensor& tensor) const {
    device_.require_here(name, tensor);
    require(tensor.scalar_type() == torch::headeronly::ScalarType::Float8_e4m3fn, name,
            "must be float8_e4m3fn");
    require(
        tensor.is_contiguous() && reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % kVectorBytes == 0,
        name, "must be contiguous and aligned to 16 bytes");
    return {tensor.const_data_ptr(), p_.depth};
  }

  const float* floats_of(const char* name, const Tensor& tensor, int64_t count) const {
    device_.require_here(name, tensor);
    if (dtype_of(name, tensor) != Dtype::kFloat32 || !tensor.is_contiguous() || tensor.numel() != count) {
      fail(name, "must be " + std::to_string(count) + " contiguous float32 values");
    }
    return static_cast<const float*>(tensor.const_data_ptr());
  }

  gemm::Projection& add(const Tensor& weight, const Tensor& scales, const OptionalTensor& bias) {
    require(weight.dim() == 2 && weight.size(1) == 2 * p_.depth && weight.size(0) <= kMaxCount / 4, "weight",
            "must be [N, K], with x's K");
    p_.weight_scales[p_.count] = floats_of("weight_scales", scales, weight.size(0));
    gemm::Projection& projection = p_.projections[p_.count++];
    sizes_.back() = projection.features = weight.size(0);
    projection.weight = matrix_of("weight", weight);
    if (!bias) return projection;
    device_.require_here("bias", *bias);
    require_output_dtype("bias", bias);
    require(bias->dim() == 1 && bias->size(0) == projection.features, "bias", "must be [N]");
    projection.bias =
        biases_.emplace_back(bias->is_contiguous() ? *bias : contiguous_copy("bias", *bias, sizes_of(*bias)))
            .const_data_ptr();
    return projection;
  }

  const DeviceScope device_;
  const Tensor& x_;
  Sizes sizes_;  // of x, then of the latest output
  gemm::Fp8Params p_;
  std::vector<Tensor> biases_;
};

}  // namespace

Tensor linear_fp8(const Tensor& x, const Tensor& x_scales, const Tensor& weight, const Tensor& weight_scales,
                  const OptionalTensor& bias, int64_t activation, const OptionalTensor& gate,
                  const OptionalTensor& gate_table, const OptionalTensor& residual, bool float16) {
  Fp8Product product(x, x_scales, activation, float16);
  Tensor out = product.project(weight, weight_scales, bias);
  product.run(gate, gate_table, residual);
  return out;
}

std::tuple<Tensor, Tensor, Tensor> linear_qkv_fp8(const Tensor& x, const Tensor& x_scales,
                                                  const Tensor& q_weight, const Tensor& q_scales,
                                                  const OptionalTensor& q_bias, const Tensor& k_weight,
                                                  const Tensor& k_scales, const OptionalTensor& k_bias,
                                                  const Tensor& v_weight, const Tensor& v_scales,
                                                  const OptionalTensor& v_bias, bool float16) {
  Fp8Product product(x, x_scales, 0, float16);
  Tensor q = product.project(q_weight, q_scales, q_bias);
  Tensor k = product.project(k_weight, k_scales, k_bias);
  Tensor v = product.project(v_weight, v_scales, v_bias);
  product.run();
  return {q, k, v};
}

Tensor linear_glu_fp8(const Tensor& x, const Tensor& x_scales, const Tensor& gate_weight,
                      const Tensor& gate_scales, const OptionalTensor& gate_bias, const Tensor& up_weight,
                      const Tensor& up_scales, const OptionalTensor& up_bias, int64_t activation,
                      bool float16) {
  Fp8Product product(x, x_scales, activation, float16);
  Tensor out = product.project(gate_weight, gate_scales, gate_bias);
  product.multiply_by(up_weight, up_scales, up_bias);
  product.run();
  return out;
}

std::tuple<Tensor, Tensor> linear_to_fp8(const Tensor& x, const Tensor& x_scales, const Tensor& x_norms,
                                         const Tensor& weight, const Tensor& weight_scales,
                                         const OptionalTensor& bias, const Tensor& reach, int64_t activation,
                                         bool float16) {
  Fp8Product product(x, x_scales, activation, float16);
  auto out = product.project_to_fp8(weight, weight_scales, bias, x_norms, reach);
  product.run();
  return out;
}

}  // namespace ltx::bindings
