#include "bindings/attention.h"

#include <algorithm>

#include "attention/api.h"

namespace ltx::bindings {
namespace {

using torch::headeronly::ScalarType;

constexpr int64_t kMaxCount = 1 << 30;  // leaves the kernels' 32-bit sums room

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
  mask.sample_stride = strides[0] * bytes;
  mask.head_stride = strides[1] * bytes;
  mask.query_stride = strides[2] * bytes;
  mask.key_stride = strides[3] * bytes;
  return mask;
}

}  // namespace

std::tuple<Tensor, Tensor> attention(const Tensor& q, const Tensor& k, const Tensor& v,
                                     const OptionalTensor& mask, const OptionalTensor& kv_lengths,
                                     double scale, bool causal, int64_t window, bool return_lse,
                                     int64_t arch) {
  const DeviceScope device("q", q);
  const Sizes sizes = sizes_of(q);
  require(sizes.size() == 4, "q", "must be [B, S, H, D]");
  require(k.dim() == 4, "k", "must be [B, S, H, D]");
  const int64_t batch = sizes[0], queries = sizes[1], heads = sizes[2], head_size = sizes[3];
  const int64_t keys = k.size(1), kv_heads = k.size(2);
  require(head_size > 0 && head_size % 8 == 0 && head_size <= attention::kMaxHeadSize, "q",
          "must have a head size that is a multiple of 8, up to 256");
  require(batch * queries * heads <= kMaxCount, "q",
          "must have at most 2^30 heads over all samples and tokens");
  require(keys <= kMaxCount, "k", "must have at most 2^30 tokens");
  require(window >= 0, "window", "must not be negative");

  Tensor out = allocate(q, sizes);
  Tensor lse = allocate(q, return_lse ? Sizes{batch, heads, queries} : Sizes{0}, Dtype::kFloat32);
  if (q.numel() == 0) return {out, lse};
  require(kv_heads > 0 && heads % kv_heads == 0, "k", "must have a number of heads that divides q's");

  attention::Params p;
  p.batch = batch;
  p.queries = queries;
  p.keys = keys;
  p.heads = heads;
  p.kv_heads = kv_heads;
  p.head_size = head_size;
  p.dtype = dtype_of("q", q);
  p.scale = static_cast<float>(scale);
  p.window = window > 0 ? std::min(window, keys) : causal ? keys : 0;
  p.out = out.mutable_data_ptr();
  p.lse = return_lse ? static_cast<float*>(lse.mutable_data_ptr()) : nullptr;
  const Sizes kv_sizes{batch, keys, kv_heads, head_size};
  std::vector<Tensor> in_use{describe_heads(device, "q", q, sizes, p.dtype, &p.q),
                             describe_heads(device, "k", k, kv_sizes, p.dtype, &p.k),
                             describe_heads(device, "v", v, kv_sizes, p.dtype, &p.v)};
  if (mask) p.mask = describe_mask(device, *mask, {batch, heads, queries, keys});
  if (kv_lengths) {
    p.kv_lengths = lengths_of(device, *kv_lengths, batch);
    p.kv_lengths_stride = kv_lengths->stride(0);
  }

  const DeviceFacts facts = device.facts(arch);
  const attention::Plan plan = attention::make_plan(p, facts);
  if (plan.workspace_floats > 0) {
    in_use.push_back(allocate(q, {plan.workspace_floats}, Dtype::kFloat32));
    p.workspace = static_cast<float*>(in_use.back().mutable_data_ptr());
  }
  check("attention", attention::forward(p, plan, facts, device.stream()));
  return {out, lse};
}

}  // namespace ltx::bindings
