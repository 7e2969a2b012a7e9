// GEMMs on 8-bit values with a scale for each row. All else is float16, or else bfloat16. An operand that
// comes without scales is quantised first, unless it is an FP8 GEMM's weight that was stored in e4m3.
#include "bindings/gemm_call.h"
#include "bindings/library.h"
#include "bindings/quantize.h"

namespace ltx::bindings {
namespace {

#if defined(CUDA_KERNEL)
// An operand of a GEMM, in 8 bits.
template <EightBit kFormat>
struct Rows {
  Tensor values;
  OptionalTensor scales, norms;

  Rows(const Tensor& given, const OptionalTensor& given_scales, const OptionalTensor& given_norms = {})
      : values(given), scales(given_scales), norms(given_norms) {
    if (scales || (kFormat == EightBit::kE4M3 && is_e4m3(values))) return;
    std::tie(values, scales, norms) = quantize_to(kFormat, given);
  }
};

template <EightBit kFormat>
class ScaledGemmCall : GemmCall {
 public:
  struct ScaledLayer {
    const char* weight_name;
    Rows<kFormat> weight;
    const char* bias_name;
    const OptionalTensor& bias;

    operator Layer() const { return {weight_name, weight.values, bias_name, bias}; }
  };

  // x must outlive it.
  ScaledGemmCall(const Rows<kFormat>& x, int64_t activation, bool float16)
      : GemmCall(x.values, activation, kFormat, float16 ? Dtype::kFloat16 : Dtype::kBFloat16) {
    scaled_.x_scales = checked_floats("x_scales", x.scales, p_.m);
  }

  using GemmCall::add_lora;
  using GemmCall::gate_and_add;

  Tensor project(const ScaledLayer& layer) {
    Tensor out = GemmCall::project(layer);
    add_scales(layer);
    return out;
  }

  // Returns the output's e4m3 values and their scales.
  TensorPair project_to_fp8(const ScaledLayer& layer, const OptionalTensor& x_norms) {
    gemm::Projection& projection = add(layer);
    add_scales(layer);
    require(projection.n > 0 && projection.n % 16 == 0, layer.weight_name, "must have a multiple of 16 rows");
    Tensor out = allocate(x_, sizes_, kFormat);
    Tensor out_scales = allocate(x_, Sizes(sizes_.begin(), sizes_.end() - 1), Dtype::kFloat32);
    projection.out = out.mutable_data_ptr();
    scaled_.out_scales = floats_of(out_scales);
    scaled_.x_norms = checked_floats("x_norms", x_norms, p_.m);
    if (layer.weight.scales)
      scaled_.weight_norms = checked_floats("weight_norms", layer.weight.norms, projection.n);
    return {out, out_scales};
  }

  void multiply_by(const ScaledLayer& layer) {
    GemmCall::multiply_by(layer);
    add_scales(layer);
  }

  void run(int64_t arch) {
    if (!has_work()) return;
    static_cast<gemm::Params&>(scaled_) = p_;
    if constexpr (kIsFp8) {
      if (scaled_.out_scales) {
        const Sizes floats{gemm::BoundsWorkspace(scaled_).end};
        scaled_.bounds = floats_of(held_.emplace_back(allocate(x_, floats, Dtype::kFloat32)));
      }
    }
    const DeviceFacts facts = device_.facts(kIsFp8 ? 0 : arch);  // no older card has FP8
    check("linear", gemm::linear(scaled_, gemm::make_plan(scaled_, facts), facts, device_.stream()));
  }

 private:
  static constexpr bool kIsFp8 = kFormat == EightBit::kE4M3;

  void add_scales(const ScaledLayer& layer) {
    require(sizes_.back() % 8 == 0, layer.weight_name, "must have a multiple of 8 rows");
    held_.push_back(layer.weight.values);
    if constexpr (kIsFp8) scaled_.has_e4m3_bias[p_.count - 1] = layer.bias && is_e4m3(*layer.bias);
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

  std::conditional_t<kIsFp8, gemm::Fp8Params, gemm::Int8Params> scaled_;
  std::vector<Tensor> held_;  // until the launch
};

template <EightBit kFormat>
Tensor linear(const Tensor& x, const OptionalTensor& x_scales, const Tensor& weight,
              const OptionalTensor& weight_scales, const OptionalTensor& bias, int64_t activation,
              const OptionalTensor& gate, const OptionalTensor& gate_table, const OptionalTensor& residual,
              const OptionalTensor& lora_x, const OptionalTensor& lora_weight, bool float16, int64_t arch) {
  const Rows<kFormat> rows(x, x_scales);
  ScaledGemmCall call(rows, activation, float16);
  Tensor out = call.project({"weight", {weight, weight_scales}, "bias", bias});
  call.gate_and_add(gate, gate_table, residual);
  call.add_lora(lora_x, lora_weight);
  call.run(arch);
  return out;
}

template <EightBit kFormat>
std::tuple<Tensor, Tensor, Tensor> linear_qkv(const Tensor& x, const OptionalTensor& x_scales,
                                              const Tensor& q_weight, const OptionalTensor& q_scales,
                                              const OptionalTensor& q_bias, const Tensor& k_weight,
                                              const OptionalTensor& k_scales, const OptionalTensor& k_bias,
                                              const Tensor& v_weight, const OptionalTensor& v_scales,
                                              const OptionalTensor& v_bias, const OptionalTensor& lora_x,
                                              const OptionalTensor& lora_weight, bool float16, int64_t arch) {
  const Rows<kFormat> rows(x, x_scales);
  ScaledGemmCall call(rows, 0, float16);
  Tensor q = call.project({"q_weight", {q_weight, q_scales}, "q_bias", q_bias});
  Tensor k = call.project({"k_weight", {k_weight, k_scales}, "k_bias", k_bias});
  Tensor v = call.project({"v_weight", {v_weight, v_scales}, "v_bias", v_bias});
  call.add_lora(lora_x, lora_weight);
  call.run(arch);
  return {q, k, v};
}

template <EightBit kFormat>
Tensor linear_glu(const Tensor& x, const OptionalTensor& x_scales, const Tensor& gate_weight,
                  const OptionalTensor& gate_scales, const OptionalTensor& gate_bias, const Tensor& up_weight,
                  const OptionalTensor& up_scales, const OptionalTensor& up_bias, int64_t activation,
                  const OptionalTensor& lora_x, const OptionalTensor& lora_weight, bool float16,
                  int64_t arch) {
  const Rows<kFormat> rows(x, x_scales);
  ScaledGemmCall call(rows, activation, float16);
  Tensor out = call.project({"gate_weight", {gate_weight, gate_scales}, "gate_bias", gate_bias});
  call.multiply_by({"up_weight", {up_weight, up_scales}, "up_bias", up_bias});
  call.add_lora(lora_x, lora_weight);
  call.run(arch);
  return out;
}

TensorPair linear_to_fp8(const Tensor& x, const OptionalTensor& x_scales, const OptionalTensor& x_norms,
                         const Tensor& weight, const OptionalTensor& weight_scales,
                         const OptionalTensor& weight_norms, const OptionalTensor& bias, int64_t activation,
                         const OptionalTensor& lora_x, const OptionalTensor& lora_weight, bool float16) {
  const Rows<EightBit::kE4M3> rows(x, x_scales, x_norms);
  ScaledGemmCall call(rows, activation, float16);
  auto out = call.project_to_fp8({"weight", {weight, weight_scales, weight_norms}, "bias", bias}, rows.norms);
  call.add_lora(lora_x, lora_weight);
  call.run(0);
  return out;
}
#endif

const Op kOps[] = {
    LTX_EIGHT_BIT_OPS(linear,
                      "(Tensor x, Tensor? x_scales, Tensor weight, Tensor? weight_scales, Tensor? bias, "
                      "int activation, Tensor? gate, Tensor? gate_table, Tensor? residual, Tensor? lora_x, "
                      "Tensor? lora_weight, bool float16, int arch) -> Tensor"),
    LTX_EIGHT_BIT_OPS(linear_qkv,
                      "(Tensor x, Tensor? x_scales, Tensor q_weight, Tensor? q_scales, Tensor? q_bias, "
                      "Tensor k_weight, Tensor? k_scales, Tensor? k_bias, Tensor v_weight, Tensor? v_scales, "
                      "Tensor? v_bias, Tensor? lora_x, Tensor? lora_weight, bool float16, int arch) "
                      "-> (Tensor, Tensor, Tensor)"),
    LTX_EIGHT_BIT_OPS(
        linear_glu,
        "(Tensor x, Tensor? x_scales, Tensor gate_weight, Tensor? gate_scales, Tensor? gate_bias, "
        "Tensor up_weight, Tensor? up_scales, Tensor? up_bias, int activation, Tensor? lora_x, "
        "Tensor? lora_weight, bool float16, int arch) -> Tensor"),
    LTX_CUDA_OP(linear_to_fp8,
                "(Tensor x, Tensor? x_scales, Tensor? x_norms, Tensor weight, Tensor? weight_scales, "
                "Tensor? weight_norms, Tensor? bias, int activation, Tensor? lora_x, Tensor? lora_weight, "
                "bool float16) -> (Tensor, Tensor)"),
};

}  // namespace
}  // namespace ltx::bindings
