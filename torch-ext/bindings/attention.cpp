// Attention. A window of zero is none, and an arch other than zero runs the kernels of an older card.
#include <algorithm>

#include "attention/backward/api.h"
#include "attention/int8/api.h"
#include "attention/neighborhood/api.h"
#include "bindings/library.h"
#include "bindings/quantize.h"

namespace ltx::bindings {
namespace {

#if defined(CUDA_KERNEL)
using torch::headeronly::ScalarType;
using Gradients = std::tuple<Tensor, Tensor, Tensor>;

// `tensor` itself if the kernels can read it in place, and otherwise a contiguous copy.
Tensor describe_heads(const DeviceScope& device, const char* name, const Tensor& tensor, const Sizes& sizes,
                      Dtype dtype, attention::Heads* heads) {
  device.require_here(name, tensor);
  require(dtype_of(name, tensor) == dtype, name, "must have the dtype of q");
  require(sizes_of(tensor) == sizes, name, "has a shape that does not match q and k");
  Sizes strides = broadcast_strides(name, tensor, sizes);
  const auto is_aligned = [&](int64_t stride) { return stride % vector_lanes(dtype) == 0; };
  const bool readable = strides[3] == 1 && std::all_of(strides.begin(), strides.end() - 1, is_aligned) &&
                        reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % kVectorBytes == 0;
  const Tensor source = readable ? tensor : contiguous_copy(name, tensor, sizes);
  if (!readable) strides = broadcast_strides(name, source, sizes);
  *heads = {source.const_data_ptr(), strides[0], strides[1], strides[2]};
  return source;
}

attention::Mask describe_mask(const DeviceScope& device, const Tensor& tensor, const Sizes& sizes) {
  device.require_here("mask", tensor);
  attention::Mask mask;
  mask.data = tensor.const_data_ptr();
  mask.boolean = tensor.scalar_type() == ScalarType::Bool;
  if (!mask.boolean) mask.dtype = dtype_of("mask", tensor);
  const Sizes strides = broadcast_strides("mask", tensor, sizes);
  const int64_t bytes = mask.boolean ? 1 : size_of(mask.dtype);
  mask.batch_stride = strides[0] * bytes;
  mask.head_stride = strides[1] * bytes;
  mask.query_stride = strides[2] * bytes;
  mask.key_stride = strides[3] * bytes;
  return mask;
}

Tensor contiguous(const DeviceScope& device, const char* name, const Tensor& tensor) {
  device.require_here(name, tensor);
  return tensor.is_contiguous() ? tensor : contiguous_copy(name, tensor, sizes_of(tensor));
}

// One call, checked and described; it has no outputs yet.
class Call {
 public:
  Call(const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& mask,
       const OptionalTensor& kv_lengths, double scale, bool causal, int64_t window)
      : device_("q", q), q_(q) {
    const Sizes sizes = sizes_of(q);
    require(sizes.size() == 4, "q", "must be [B, S, H, D]");
    require(k.dim() == 4, "k", "must be [B, S, H, D]");
    const int64_t batch = sizes[0], queries = sizes[1], heads = sizes[2], head_dim = sizes[3];
    const int64_t keys = k.size(1), kv_heads = k.size(2);
    require(head_dim > 0 && head_dim % attention::kHeadDimMultiple == 0 && head_dim <= attention::kMaxHeadDim,
            "q", "must have a head_dim that is a multiple of ", attention::kHeadDimMultiple, ", up to ",
            attention::kMaxHeadDim);
    require(batch * queries * heads <= attention::kMaxRows, "q", "must have at most ", attention::kMaxRows,
            " heads over all samples and tokens");
    require(keys <= attention::kMaxRows, "k", "must have at most ", attention::kMaxRows, " tokens");
    require(window >= 0, "window", "must not be negative");
    if (q.numel() == 0) return;
    require(kv_heads > 0 && heads % kv_heads == 0, "k", "must have a number of heads that divides q's");

    p_.batch = batch;
    p_.seqlen_q = queries;
    p_.seqlen_k = keys;
    p_.heads = heads;
    p_.kv_heads = kv_heads;
    p_.head_dim = head_dim;
    p_.dtype = dtype_of("q", q);
    p_.scale = attention::SoftmaxScale::of(scale);
    p_.window = window > 0 ? std::min(window, keys) : causal ? keys : 0;
    const Sizes kv_sizes{batch, keys, kv_heads, head_dim};
    in_use_ = {describe_heads(device_, "q", q, sizes, p_.dtype, &p_.q),
               describe_heads(device_, "k", k, kv_sizes, p_.dtype, &p_.k),
               describe_heads(device_, "v", v, kv_sizes, p_.dtype, &p_.v)};
    if (mask) p_.mask = describe_mask(device_, *mask, {batch, heads, queries, keys});
    if (kv_lengths) {
      p_.kv_lengths = lengths_of(device_, *kv_lengths, batch);
      p_.kv_lengths_stride = kv_lengths->stride(0);
    }
  }

  void cap_scores(double softcap, double scale) {
    require(softcap > 0 && scale > 0, "softcap", "and scale must be positive");
    p_.softcap = softcap / scale;
  }

  // `sizes` are q's, or have its last two joined.
  Tensor run(const Sizes& sizes, float* lse, int64_t arch) {
    Tensor out = allocate(q_, sizes);
    if (q_.numel() == 0) return out;
    p_.lse = lse;
    const DeviceFacts facts = device_.facts(arch);
    launch(out, attention::make_plan(p_, facts), facts);
    return out;
  }

  Tensor run_in_int8(int64_t arch) {
    const Sizes sizes = sizes_of(q_);
    require(sizes[3] == 64 || sizes[3] == 128, "q", "must have a head_dim of 64 or 128");
    require(dtype_of("q", q_) != Dtype::kFloat32, "q", "must be float16 or bfloat16");
    require(p_.mask.query_stride == 0, "mask", "must be the same for all queries");
    if (p_.seqlen_k == 0) return run(sizes, nullptr, arch);
    const DeviceFacts facts = device_.facts(arch);
    require(has_tensor_cores(facts, p_.dtype), "q", "must have a dtype for which this GPU has tensor cores");
    const int64_t key_tiles = int64_t{p_.batch} * p_.kv_heads * (p_.seqlen_k / attention::kInt8BlockN + 1);
    require(key_tiles <= INT32_MAX, "k", "has too many heads over all samples and tokens");
    Tensor out = allocate(q_, sizes);
    launch(out, attention::make_int8_plan(p_, facts), facts);
    return out;
  }

  // Of contiguous tensors.
  Tensor run_in_boxes(const Sizes& grid, const Sizes& box, int64_t arch) {
    require(q_.size(3) == attention::kNeighborhoodHeadDim, "q", "must have a head_dim of ",
            attention::kNeighborhoodHeadDim);
    const auto fits = [&](int axis) {
      return box[axis] > 0 && box[axis] <= grid[axis] && grid[axis] <= q_.size(1);
    };
    require(grid.size() == 3 && box.size() == 3 && fits(0) && fits(1) && fits(2) &&
                box[2] <= attention::kMaxBoxWidth,
            "box", "must be three sizes within the grid's, the last at most ", attention::kMaxBoxWidth);
    require(q_.size(1) % grid[2] == 0 && grid[0] * grid[1] == q_.size(1) / grid[2], "grid",
            "must have the tokens of q");
    Tensor out = allocate(q_, sizes_of(q_));
    if (q_.numel() == 0) return out;
    require(p_.seqlen_k == p_.seqlen_q && p_.kv_heads == p_.heads, "k", "must have the shape of q");
    require(p_.scale.usual > 0.0f, "scale", "must be positive");
    const auto point = [](const Sizes& sizes) {
      return attention::Point{int(sizes[0]), int(sizes[1]), int(sizes[2])};
    };
    p_.out = out.mutable_data_ptr();
    const attention::NeighborhoodParams params{p_, point(grid), point(box)};
    check("neighborhood_attention", attention::forward(params, device_.facts(arch), device_.stream()));
    return out;
  }

  // Of contiguous tensors.
  Gradients run_backward(const Tensor& grad, const Tensor& out, const Tensor& lse) {
    const Sizes sizes = sizes_of(q_), kv_sizes{p_.batch, p_.seqlen_k, p_.heads, p_.head_dim};
    require(q_.numel() > 0 && p_.seqlen_k > 0, "q", "and k must not be empty");
    require(sizes[3] == 64 || sizes[3] == 128, "q", "must have a head_dim of 64 or 128");
    require(p_.dtype != Dtype::kFloat32, "q", "must be float16 or bfloat16");
    require(p_.kv_heads == p_.heads, "k", "must have the heads of q");
    require(p_.mask.query_stride == 0, "mask", "must be the same for all queries");
    const Sizes rows{p_.batch, p_.heads, p_.seqlen_q};
    require(lse.scalar_type() == ScalarType::Float && sizes_of(lse) == rows, "lse",
            "must be float32 [B, H, S]");

    attention::BackwardParams p{p_};
    attention::Heads heads;
    p.out =
        in_use_.emplace_back(describe_heads(device_, "out", out, sizes, p.dtype, &heads)).mutable_data_ptr();
    p.grad =
        in_use_.emplace_back(describe_heads(device_, "grad", grad, sizes, p.dtype, &heads)).const_data_ptr();
    p.lse = floats_of(lse);
    p.deltas = floats_of(in_use_.emplace_back(allocate(q_, rows, Dtype::kFloat32)));
    const Tensor grad_q = allocate(q_, sizes), grad_k = allocate(q_, kv_sizes),
                 grad_v = allocate(q_, kv_sizes);
    p.grad_q = grad_q.mutable_data_ptr();
    p.grad_k = grad_k.mutable_data_ptr();
    p.grad_v = grad_v.mutable_data_ptr();
    check("attention_backward", attention::backward(p, device_.facts(0), device_.stream()));
    return {grad_q, grad_k, grad_v};
  }

  TensorPair run_to_fp8() {
    const Sizes rows{q_.size(0), q_.size(1)}, sizes{q_.size(0), q_.size(1), q_.size(2) * q_.size(3)};
    const DeviceFacts facts = device_.facts(0);
    attention::Plan plan = q_.numel() > 0 ? attention::make_plan(p_, facts) : attention::Plan{};
    plan.workspace_floats = attention::fp8_workspace_floats(p_, plan);
    if (plan.workspace_floats == 0) {
      auto [values, scales, norms] = quantize_to(EightBit::kE4M3, run(sizes, nullptr, 0));
      return {values, scales};
    }
    Tensor values = allocate(q_, sizes, EightBit::kE4M3), scales = allocate(q_, rows, Dtype::kFloat32);
    p_.out_scales = floats_of(scales);
    launch(values, plan, facts);
    return {values, scales};
  }

 private:
  template <class Plan>
  void launch(const Tensor& out, const Plan& plan, const DeviceFacts& facts) {
    p_.out = out.mutable_data_ptr();
    if (plan.workspace_floats > 0) {
      p_.workspace = floats_of(in_use_.emplace_back(allocate(q_, {plan.workspace_floats}, Dtype::kFloat32)));
    }
    check("attention", attention::forward(p_, plan, facts, device_.stream()));
  }

  const DeviceScope device_;
  const Tensor& q_;
  attention::Params p_;
  std::vector<Tensor> in_use_;  // until the launch
};

// Returns the output, and the log-sum-exp or an empty tensor.
TensorPair attention(const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& mask,
                     const OptionalTensor& kv_lengths, double scale, bool causal, int64_t window,
                     bool return_lse, int64_t arch) {
  Call call(q, k, v, mask, kv_lengths, scale, causal, window);
  Tensor lse = allocate(q, return_lse ? Sizes{q.size(0), q.size(2), q.size(1)} : Sizes{0}, Dtype::kFloat32);
  return {call.run(sizes_of(q), return_lse ? floats_of(lse) : nullptr, arch), lse};
}

Tensor attention_softcap(const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& mask,
                         const OptionalTensor& kv_lengths, double scale, bool causal, int64_t window,
                         double softcap, int64_t arch) {
  Call call(q, k, v, mask, kv_lengths, scale, causal, window);
  call.cap_scores(softcap, scale);
  return call.run(sizes_of(q), nullptr, arch);
}

Tensor attention_int8(const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& mask,
                      const OptionalTensor& kv_lengths, double scale, bool causal, int64_t arch) {
  return Call(q, k, v, mask, kv_lengths, scale, causal, 0).run_in_int8(arch);
}

Tensor neighborhood_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Sizes& grid,
                              const Sizes& box, double scale, int64_t arch) {
  const DeviceScope device("q", q);
  const Tensor queries = contiguous(device, "q", q);
  return Call(queries, contiguous(device, "k", k), contiguous(device, "v", v), {}, {}, scale, false, 0)
      .run_in_boxes(grid, box, arch);
}

Gradients attention_backward(const Tensor& grad, const Tensor& q, const Tensor& k, const Tensor& v,
                             const OptionalTensor& mask, const Tensor& out, const Tensor& lse, double scale) {
  const DeviceScope device("q", q);
  const Tensor queries = contiguous(device, "q", q);
  return Call(queries, contiguous(device, "k", k), contiguous(device, "v", v), mask, {}, scale, false, 0)
      .run_backward(contiguous(device, "grad", grad), contiguous(device, "out", out),
                    contiguous(device, "lse", lse));
}

// Returns [B, S, H * D] values in e4m3, and a scale for each token.
TensorPair attention_fp8(const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& mask,
                         double scale, bool causal) {
  return Call(q, k, v, mask, {}, scale, causal, 0).run_to_fp8();
}
#endif

const Op kOps[] = {
    LTX_CUDA_OP(attention_backward,
                "(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor out, Tensor lse, "
                "float scale) -> (Tensor, Tensor, Tensor)"),
    LTX_CUDA_OP(attention,
                "(Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? kv_lengths, float scale, "
                "bool causal, SymInt window, bool return_lse, int arch) -> (Tensor, Tensor)"),
    LTX_CUDA_OP(attention_softcap,
                "(Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? kv_lengths, float scale, "
                "bool causal, SymInt window, float softcap, int arch) -> Tensor"),
    LTX_CUDA_OP(attention_int8,
                "(Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? kv_lengths, float scale, "
                "bool causal, int arch) -> Tensor"),
    LTX_CUDA_OP(neighborhood_attention,
                "(Tensor q, Tensor k, Tensor v, SymInt[] grid, int[] box, float scale, int arch) -> Tensor"),
    LTX_CUDA_OP(attention_fp8,
                "(Tensor q, Tensor k, Tensor v, Tensor? mask, float scale, bool causal) -> (Tensor, Tensor)"),
};

}  // namespace
}  // namespace ltx::bindings
