// The fused GEMMs of a decoding step, in float16 or bfloat16. A weight with scales has 8 bits.
#include "attention/api.h"
#include "bindings/gemm_call.h"
#include "bindings/library.h"

namespace ltx::bindings {
namespace {

#if defined(CUDA_KERNEL)
class DecodeStep : public GemmCall {
 public:
  DecodeStep(const Tensor& x, int64_t activation) : GemmCall(x, activation) {
    require(has_tensor_cores(device_.facts(0), p_.dtype), "x",
            "must be float16, or bfloat16 on sm_80 and later");
    require(p_.m >= 1 && p_.m <= gemm::kMaxDecodeM, "x", "must have 1 to ", gemm::kMaxDecodeM, " rows");
    require(p_.k > 0 && p_.k % 8 == 0, "x", "must end in a multiple of 8");
  }

  // Before anything else that concerns heads.
  void append_to(const Tensor& keys, const Tensor& values, const Tensor& lengths) {
    require(x_.dim() == 2, "x", "must be [B, D]");
    require(keys.dim() == 4 && keys.size(0) == p_.m && keys.size(1) <= INT32_MAX && keys.size(2) > 0, "keys",
            "must be [B, capacity, heads, head_dim]");
    require(sizes_of(values) == sizes_of(keys), "values", "must have the shape of keys");
    const int64_t head_dim = keys.size(3);
    require(
        head_dim > 0 && head_dim % gemm::kAppendHeadDimMultiple == 0 && head_dim <= attention::kMaxHeadDim,
        "keys", "must have a head_dim that is a multiple of ", gemm::kAppendHeadDimMultiple, ", up to ",
        attention::kMaxHeadDim);
    gemm::KVAppend& append = p_.append;
    append.head_dim = head_dim;
    append.capacity = keys.size(1);
    append.keys = cache_of("keys", keys);
    append.values = cache_of("values", values);
    append.lengths = lengths_of(device_, lengths, p_.m);
    append.lengths_stride = lengths.stride(0);
    kv_width_ = keys.size(2) * head_dim;
  }

  void rotate(const Tensor& cos, const Tensor& sin) {
    const int64_t width = cos.dim() == 2 ? cos.size(1) : 0;
    require(width % 2 == 0 && width <= p_.append.head_dim, "cos", "must have an even width, up to head_dim");
    p_.append.rotary_dim = width;
    p_.append.cos = table_of("cos", cos);
    p_.append.sin = table_of("sin", sin);
  }

  // A weight that is wider than a head makes both norms span the heads.
  void norm_heads(const OptionalTensor& q_weight, const OptionalTensor& k_weight, int64_t q_width, double eps,
                  bool unit_offset) {
    require(q_weight || !k_weight, "q_norm_weight", "must be given with k_norm_weight");
    require(k_weight || !q_weight, "k_norm_weight", "must be given with q_norm_weight");
    if (!q_weight) return;
    gemm::KVAppend& append = p_.append;
    const bool spans = append.norms_span_heads = q_weight->numel() > append.head_dim;
    append.norms[0] =
        norm_of("q_norm_weight", *q_weight, spans ? q_width : append.head_dim, eps, unit_offset);
    append.norms[1] =
        norm_of("k_norm_weight", *k_weight, spans ? kv_width_ : append.head_dim, eps, unit_offset);
  }

  // Returns q.
  Tensor project_heads(const Layer& q, const Layer& k, const Layer& v) {
    for (const Layer* layer : {&q, &k, &v}) {
      gemm::Projection& projection = add(*layer, layer == &q ? std::nullopt : std::optional(kv_width_));
      if (!p_.appends_in_gemv())
        projection.out = before_append_.emplace_back(allocate(x_, sizes_)).mutable_data_ptr();
    }
    const int64_t head_dim = p_.append.head_dim, width = p_.projections[0].n;
    require(width > 0 && width % head_dim == 0, q.weight_name, "must have whole heads");
    Tensor out = allocate(x_, {p_.m, 1, width / head_dim, head_dim});
    p_.append.queries = out.mutable_data_ptr();
    return out;
  }

 private:
  gemm::Norm norm_of(const char* name, const Tensor& weight, int64_t width, double eps, bool unit_offset) {
    require(sizes_of(weight) == Sizes{width}, name, "must be [", width, "]");
    return {matrix_of(name, weight, {width}).data, static_cast<float>(eps), unit_offset};
  }

  gemm::Matrix table_of(const char* name, const Tensor& table) const {
    require(table.dim() == 2 && (table.size(0) == 1 || table.size(0) == p_.m) &&
                table.size(1) == p_.append.rotary_dim,
            name, "must be [B or 1, the width that turns]");
    device_.require_here(name, table);
    require(dtype_of(name, table) == Dtype::kFloat32 && table.stride(1) == 1, name,
            "must have contiguous float32 rows");
    return {table.const_data_ptr(), table.size(0) == 1 ? 0 : table.stride(0)};
  }

  gemm::KVCache cache_of(const char* name, const Tensor& cache) const {
    require_like_output(name, cache);
    require(cache.stride(3) == 1, name, "must have contiguous heads");
    return {cache.mutable_data_ptr(), cache.stride(0), cache.stride(1), cache.stride(2)};
  }

  int64_t kv_width_ = 0;
  std::vector<Tensor> before_append_;
};

Tensor decode_linear(const Tensor& x, const Tensor& weight, const OptionalTensor& scales,
                     const OptionalTensor& bias, const OptionalTensor& gate, const OptionalTensor& gate_table,
                     const OptionalTensor& residual, const OptionalTensor& lora_x,
                     const OptionalTensor& lora_weight, bool settled, int64_t arch) {
  DecodeStep step(x, 0);
  Tensor out = step.project({"weight", weight, "bias", bias, &scales});
  step.gate_and_add(gate, gate_table, residual);
  step.add_lora(lora_x, lora_weight);
  step.run(arch, settled);
  return out;
}

Tensor decode_glu(const Tensor& x, const Tensor& gate_weight, const OptionalTensor& gate_scales,
                  const OptionalTensor& gate_bias, const Tensor& up_weight, const OptionalTensor& up_scales,
                  const OptionalTensor& up_bias, int64_t activation, const OptionalTensor& lora_x,
                  const OptionalTensor& lora_weight, bool settled, int64_t arch) {
  DecodeStep step(x, activation);
  Tensor out = step.project({"gate_weight", gate_weight, "gate_bias", gate_bias, &gate_scales});
  step.multiply_by({"up_weight", up_weight, "up_bias", up_bias, &up_scales});
  step.add_lora(lora_x, lora_weight);
  step.run(arch, settled);
  return out;
}

// Returns q, and writes into the KV cache.
Tensor decode_qkv(const Tensor& x, const Tensor& q_weight, const OptionalTensor& q_scales,
                  const OptionalTensor& q_bias, const Tensor& k_weight, const OptionalTensor& k_scales,
                  const OptionalTensor& k_bias, const Tensor& v_weight, const OptionalTensor& v_scales,
                  const OptionalTensor& v_bias, const OptionalTensor& q_norm_weight,
                  const OptionalTensor& k_norm_weight, double head_eps, bool head_unit_offset,
                  const Tensor& cos, const Tensor& sin, const Tensor& keys, const Tensor& values,
                  const Tensor& kv_lengths, const OptionalTensor& lora_x, const OptionalTensor& lora_weight,
                  bool settled, int64_t arch) {
  DecodeStep step(x, 0);
  step.append_to(keys, values, kv_lengths);
  step.rotate(cos, sin);
  step.norm_heads(q_norm_weight, k_norm_weight, q_weight.size(0), head_eps, head_unit_offset);
  Tensor q = step.project_heads({"q_weight", q_weight, "q_bias", q_bias, &q_scales},
                                {"k_weight", k_weight, "k_bias", k_bias, &k_scales},
                                {"v_weight", v_weight, "v_bias", v_bias, &v_scales});
  step.add_lora(lora_x, lora_weight);
  step.run(arch, settled);
  return q;
}
#endif

const Op kOps[] = {
    LTX_CUDA_OP(decode_linear,
                "(Tensor x, Tensor weight, Tensor? scales, Tensor? bias, Tensor? gate, Tensor? gate_table, "
                "Tensor? residual, Tensor? lora_x, Tensor? lora_weight, bool settled, int arch) -> Tensor"),
    LTX_CUDA_OP(decode_glu,
                "(Tensor x, Tensor gate_weight, Tensor? gate_scales, Tensor? gate_bias, Tensor up_weight, "
                "Tensor? up_scales, Tensor? up_bias, int activation, Tensor? lora_x, Tensor? lora_weight, "
                "bool settled, int arch) -> Tensor"),
    LTX_CUDA_OP(decode_qkv,
                "(Tensor x, Tensor q_weight, Tensor? q_scales, Tensor? q_bias, Tensor k_weight, "
                "Tensor? k_scales, Tensor? k_bias, Tensor v_weight, Tensor? v_scales, Tensor? v_bias, "
                "Tensor? q_norm_weight, Tensor? k_norm_weight, float head_eps, bool head_unit_offset, "
                "Tensor cos, Tensor sin, Tensor(a!) keys, Tensor(b!) values, Tensor kv_lengths, "
                "Tensor? lora_x, Tensor? lora_weight, bool settled, int arch) -> Tensor"),
};

}  // namespace
}  // namespace ltx::bindings
