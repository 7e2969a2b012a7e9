// The fused GEMVs of a decode step, in float16 or bfloat16.
#include "attention/api.h"
#include "bindings/gemm_call.h"
#include "bindings/library.h"

namespace ltx::bindings {
namespace {

#if defined(CUDA_KERNEL)
class DecodeStep : public GemmCall {
 public:
  DecodeStep(const Tensor& x, const Tensor& norm_weight, double eps, int64_t activation)
      : GemmCall(x, activation) {
    require(has_tensor_cores(device_.facts(0), p_.dtype), "x",
            "must be float16, or bfloat16 on sm_80 and later");
    require(p_.m >= 1 && p_.m <= gemm::kMaxGemvM, "x", "must have 1 to ", gemm::kMaxGemvM, " rows");
    require(p_.k > 0 && p_.k % 8 == 0, "x", "must end in a multiple of 8");
    p_.norm = norm_of("norm_weight", norm_weight, p_.k, eps);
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

  void norm_heads(const OptionalTensor& q_weight, const OptionalTensor& k_weight, double eps) {
    require(q_weight || !k_weight, "q_norm_weight", "must be given with k_norm_weight");
    require(k_weight || !q_weight, "k_norm_weight", "must be given with q_norm_weight");
    if (!q_weight) return;
    p_.append.norms[0] = norm_of("q_norm_weight", *q_weight, p_.append.head_dim, eps);
    p_.append.norms[1] = norm_of("k_norm_weight", *k_weight, p_.append.head_dim, eps);
  }

  void rotate(const Tensor& cos, const Tensor& sin) {
    p_.append.cos = table_of("cos", cos);
    p_.append.sin = table_of("sin", sin);
  }

  // Returns q.
  Tensor project_heads(const Layer& q, const Layer& k, const Layer& v) {
    const int64_t head_dim = p_.append.head_dim;
    gemm::Projection& queries = add(q);
    require(queries.n > 0 && queries.n % head_dim == 0, q.weight_name, "must have whole heads");
    Tensor out = allocate(x_, {p_.m, 1, queries.n / head_dim, head_dim});
    queries.out = out.mutable_data_ptr();
    for (const Layer* layer : {&k, &v}) {
      gemm::Projection& projection = add(*layer, kv_width_);
      if (p_.append.norms[0].weight)
        projection.out = before_norms_.emplace_back(allocate(x_, sizes_)).mutable_data_ptr();
    }
    return out;
  }

 private:
  gemm::Norm norm_of(const char* name, const Tensor& weight, int64_t width, double eps) {
    require(sizes_of(weight) == Sizes{width}, name, "must be [", width, "]");
    return {matrix_of(name, weight, {width}).data, static_cast<float>(eps)};
  }

  gemm::Matrix table_of(const char* name, const Tensor& table) const {
    require(table.dim() == 2 && (table.size(0) == 1 || table.size(0) == p_.m) &&
                table.size(1) == p_.append.head_dim,
            name, "must be [B or 1, head_dim]");
    require_like_output(name, table);
    require(table.stride(1) == 1, name, "must have contiguous rows");
    return {table.const_data_ptr(), table.size(0) == 1 ? 0 : table.stride(0)};
  }

  gemm::KVCache cache_of(const char* name, const Tensor& cache) const {
    require_like_output(name, cache);
    require(cache.stride(3) == 1, name, "must have contiguous heads");
    return {cache.mutable_data_ptr(), cache.stride(0), cache.stride(1), cache.stride(2)};
  }

  int64_t kv_width_ = 0;
  std::vector<Tensor> before_norms_;
};

Tensor norm_linear_glu(const Tensor& x, const Tensor& norm_weight, double eps, const Tensor& gate_weight,
                       const OptionalTensor& gate_bias, const Tensor& up_weight,
                       const OptionalTensor& up_bias, int64_t activation) {
  DecodeStep step(x, norm_weight, eps, activation);
  Tensor out = step.project({"gate_weight", gate_weight, "gate_bias", gate_bias});
  step.multiply_by({"up_weight", up_weight, "up_bias", up_bias});
  step.run(0);
  return out;
}

// Returns q, and writes into the KV cache.
Tensor norm_qkv_append(const Tensor& x, const Tensor& norm_weight, double eps, const Tensor& q_weight,
                       const OptionalTensor& q_bias, const Tensor& k_weight, const OptionalTensor& k_bias,
                       const Tensor& v_weight, const OptionalTensor& v_bias,
                       const OptionalTensor& q_norm_weight, const OptionalTensor& k_norm_weight,
                       double head_eps, const Tensor& cos, const Tensor& sin, const Tensor& keys,
                       const Tensor& values, const Tensor& kv_lengths) {
  DecodeStep step(x, norm_weight, eps, 0);
  step.append_to(keys, values, kv_lengths);
  step.norm_heads(q_norm_weight, k_norm_weight, head_eps);
  step.rotate(cos, sin);
  Tensor q =
      step.project_heads({"q_weight", q_weight, "q_bias", q_bias}, {"k_weight", k_weight, "k_bias", k_bias},
                         {"v_weight", v_weight, "v_bias", v_bias});
  step.run(0);
  return q;
}
#endif

const Op kOps[] = {
    LTX_CUDA_OP(norm_linear_glu,
                "(Tensor x, Tensor norm_weight, float eps, Tensor gate_weight, Tensor? gate_bias, "
                "Tensor up_weight, Tensor? up_bias, int activation) -> Tensor"),
    LTX_CUDA_OP(norm_qkv_append,
                "(Tensor x, Tensor norm_weight, float eps, Tensor q_weight, Tensor? q_bias, "
                "Tensor k_weight, Tensor? k_bias, Tensor v_weight, Tensor? v_bias, Tensor? q_norm_weight, "
                "Tensor? k_norm_weight, float head_eps, Tensor cos, Tensor sin, Tensor(a!) keys, "
                "Tensor(b!) values, Tensor kv_lengths) -> Tensor"),
};

}  // namespace
}  // namespace ltx::bindings
