// GEMMs on e4m3 values with a scale for each row. All else is float16, or else bfloat16. An operand that
// comes without scales is quantised first, unless it is a weight that was stored in e4m3.
#include "bindings/gemm_call.h"
#include "bindings/library.h"
#include "bindings/quantize.h"

namespace ltx::bindings {
namespace {

#if defined(CUDA_KERNEL)
// An operand of a GEMM, in e4m3.
struct Rows {
  Tensor values;
  OptionalTensor scales, norms;

  static Rows of(const Tensor& values, const OptionalTensor& scales, const OptionalTensor& norms = {}) {
    if (scales || is_e4m3(values)) return {values, scales, norms};
    auto [own_values, own_scales, own_norms] = quantize(values);
    return {own_values, own_scales, own_norms};
  }
};

// A layer whose weight may still have to be quantised.
struct Fp8Layer {
  const char* weight_name;
  Rows weight;
  const char* bias_name;
  const OptionalTensor& bias;

  operator Layer() const { return {weight_name, weight.values, bias_name, bias}; }
};

class Fp8GemmCall : GemmCall {
 public:
  // x must outlive it.
  Fp8GemmCall(const Rows& x, int64_t activation, bool float16)
      : GemmCall(x.values, activation, float16 ? Dtype::kFloat16 : Dtype::kBFloat16) {
    scaled_.x_scales = checked_floats("x_scales", x.scales, p_.m);
  }

  using GemmCall::add_lora;
  using GemmCall::gate_and_add;

  Tensor project(const Fp8Layer& layer) {
    Tensor out = GemmCall::project(layer);
    add_scales(layer);
    return out;
  }

  // Returns the output's e4m3 values and their scales.
  TensorPair project_to_fp8(const Fp8Layer& layer, const OptionalTensor& x_norms) {
    gemm::Projection& projection = add(layer);
    add_scales(layer);
    require(projection.n > 0 && projection.n % 16 == 0, layer.weight_name, "must have a multiple of 16 rows");
    Tensor out = allocate_fp8(x_, sizes_);
    Tensor out_scales = allocate(x_, Sizes(sizes_.begin(), sizes_.end() - 1), Dtype::kFloat32);
    projection.out = out.mutable_data_ptr();
    scaled_.out_scales = floats_of(out_scales);
    scaled_.x_norms = checked_floats("x_norms", x_norms, p_.m);
    if (layer.weight.scales)
      scaled_.weight_norms = checked_floats("weight_norms", layer.weight.norms, projection.n);
    return {out, out_scales};
  }

  void multiply_by(const Fp8Layer& layer) {
    GemmCall::multiply_by(layer);
    add_scales(layer);
  }

  void run() {
    if (!has_work()) return;
    static_cast<gemm::Params&>(scaled_) = p_;
    if (scaled_.out_scales) {
      scaled_.bounds =
          floats_of(held_.emplace_back(allocate(x_, {gemm::BoundsWorkspace(scaled_).end}, Dtype::kFloat32)));
    }
    const DeviceFacts facts = device_.facts(0);
    check("linear_fp8", gemm::linear_fp8 ? gemm::linear_fp8(scaled_, gemm::make_plan(scaled_, facts), facts,
                                                            device_.stream())
                                         : Status{kMissingArch});
  }

 private:
  void add_scales(const Fp8Layer& layer) {
    require(sizes_.back() % 8 == 0, layer.weight_name, "must have a multiple of 8 rows");
    held_.push_back(layer.weight.values);
    scaled_.has_e4m3_bias[p_.count - 1] = layer.bias && is_e4m3(*layer.bias);
    if (!layer.weight.scales) return;
    scaled_.weight_scales[p_.count - 1] = checked_floats("weight_scales", layer.weight.scales, sizes_.back());
  }

  const float* checked_floats(const char* name, const OptionalTensor& tensor, int64_t count) {
    require(tensor && dtype_of(name, *tensor) == Dtype::kFloat32 && tensor->is_contiguous() &&
                tensor->numel() == count,
            name, "must be ", count, " contiguous float32 values");
    device_.require_here(name, *tensor);
    return static_cast<const float*>(held_.emplace_back(*tensor).const_data_ptr());
  }

  gemm::Fp8Params scaled_;
  std::vector<Tensor> held_;  // until the launch
};

Tensor linear_fp8(const Tensor& x, const OptionalTensor& x_scales, const Tensor& weight,
                  const OptionalTensor& weight_scales, const OptionalTensor& bias, int64_t activation,
                  const OptionalTensor& gate, const OptionalTensor& gate_table,
                  const OptionalTensor& residual, const OptionalTensor& lora_x,
                  const OptionalTensor& lora_weight, bool float16) {
  const Rows rows = Rows::of(x, x_scales);
  Fp8GemmCall call(rows, activation, float16);
  Tensor out = call.project({"weight", Rows::of(weight, weight_scales), "bias", bias});
  call.gate_and_add(gate, gate_table, residual);
  call.add_lora(lora_x, lora_weight);
  call.run();
  return out;
}

std::tuple<Tensor, Tensor, Tensor> linear_qkv_fp8(const Tensor& x, const OptionalTensor& x_scales,
                                                  const Tensor& q_weight, const OptionalTensor& q_scales,
                                                  const OptionalTensor& q_bias, const Tensor& k_weight,
                                                  const OptionalTensor& k_scales,
                                                  const OptionalTensor& k_bias, const Tensor& v_weight,
                                                  const OptionalTensor& v_scales,
                                                  const OptionalTensor& v_bias, const OptionalTensor& lora_x,
                                                  const OptionalTensor& lora_weight, bool float16) {
  const Rows rows = Rows::of(x, x_scales);
  Fp8GemmCall call(rows, 0, float16);
  Tensor q = call.project({"q_weight", Rows::of(q_weight, q_scales), "q_bias", q_bias});
  Tensor k = call.project({"k_weight", Rows::of(k_weight, k_scales), "k_bias", k_bias});
  Tensor v = call.project({"v_weight", Rows::of(v_weight, v_scales), "v_bias", v_bias});
  call.add_lora(lora_x, lora_weight);
  call.run();
  return {q, k, v};
}

Tensor linear_glu_fp8(const Tensor& x, const OptionalTensor& x_scales, const Tensor& gate_weight,
                      const OptionalTensor& gate_scales, const OptionalTensor& gate_bias,
                      const Tensor& up_weight, const OptionalTensor& up_scales, const OptionalTensor& up_bias,
                      int64_t activation, const OptionalTensor& lora_x, const OptionalTensor& lora_weight,
                      bool float16) {
  const Rows rows = Rows::of(x, x_scales);
  Fp8GemmCall call(rows, activation, float16);
  Tensor out = call.project({"gate_weight", Rows::of(gate_weight, gate_scales), "gate_bias", gate_bias});
  call.multiply_by({"up_weight", Rows::of(up_weight, up_scales), "up_bias", up_bias});
  call.add_lora(lora_x, lora_weight);
  call.run();
  return out;
}

TensorPair linear_to_fp8(const Tensor& x, const OptionalTensor& x_scales, const OptionalTensor& x_norms,
                         const Tensor& weight, const OptionalTensor& weight_scales,
                         const OptionalTensor& weight_norms, const OptionalTensor& bias, int64_t activation,
                         const OptionalTensor& lora_x, const OptionalTensor& lora_weight, bool float16) {
  const Rows rows = Rows::of(x, x_scales, x_norms);
  Fp8GemmCall call(rows, activation, float16);
  auto out = call.project_to_fp8({"weight", Rows::of(weight, weight_scales, weight_norms), "bias", bias},
                                 rows.norms);
  call.add_lora(lora_x, lora_weight);
  call.run();
  return out;
}
#endif

const Op kOps[] = {
    LTX_CUDA_OP(linear_fp8,
                "(Tensor x, Tensor? x_scales, Tensor weight, Tensor? weight_scales, Tensor? bias, "
                "int activation, Tensor? gate, Tensor? gate_table, Tensor? residual, Tensor? lora_x, Tensor? "
                "lora_weight, bool float16) "
                "-> Tensor"),
    LTX_CUDA_OP(
        linear_qkv_fp8,
        "(Tensor x, Tensor? x_scales, Tensor q_weight, Tensor? q_scales, Tensor? q_bias, "
        "Tensor k_weight, Tensor? k_scales, Tensor? k_bias, Tensor v_weight, Tensor? v_scales, "
        "Tensor? v_bias, Tensor? lora_x, Tensor? lora_weight, bool float16) -> (Tensor, Tensor, Tensor)"),
    LTX_CUDA_OP(linear_glu_fp8,
                "(Tensor x, Tensor? x_scales, Tensor gate_weight, Tensor? gate_scales, Tensor? gate_bias, "
                "Tensor up_weight, Tensor? up_scales, Tensor? up_bias, int activation, Tensor? lora_x, "
                "Tensor? lora_weight, bool float16) "
                "-> Tensor"),
    LTX_CUDA_OP(linear_to_fp8,
                "(Tensor x, Tensor? x_scales, Tensor? x_norms, Tensor weight, Tensor? weight_scales, "
                "Tensor? weight_norms, Tensor? bias, int activation, Tensor? lora_x, Tensor? lora_weight, "
                "bool float16) -> (Tensor, Tensor)"),
};

}  // namespace
}  // namespace ltx::bindings
