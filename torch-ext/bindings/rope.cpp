// Rotary embeddings, forward and backward.
#include <algorithm>

#include "bindings/backward_inputs.h"
#include "bindings/library.h"

namespace ltx::bindings {
namespace {

#if defined(CUDA_KERNEL)
using rowwise::Pairing;

Sizes bshd_sizes(const char* argument, const Tensor& x) {
  const Sizes sizes = sizes_of(x);
  require(sizes.size() == 4 && sizes[3] % 2 == 0, argument, "must be [B, S, H, D] with an even D");
  return sizes;
}

struct RopeInputs {
  OptionalTensor k, q_weight, k_weight;
  std::optional<double> eps;  // given if a norm comes first
  bool rounds_first = false;
};

std::pair<Tensor, OptionalTensor> run_rope(const char* op, const char* name, const Tensor& q,
                                           const RopeInputs& in, const Tensor& cos, const Tensor& sin,
                                           bool interleaved) {
  const DeviceScope device(name, q);
  const Sizes sizes = bshd_sizes(name, q);
  Sizes table_sizes = sizes;

  rowwise::RopeParams p;
  p.batch = sizes[0];
  p.tokens = sizes[1];
  p.head_dim = sizes[3];
  p.normalized = in.eps.has_value();
  p.eps = static_cast<float>(in.eps.value_or(0.0));
  p.rounds_first = in.rounds_first;
  const auto bind = [&](const char* argument, const Tensor& x, const OptionalTensor& weight,
                        rowwise::RopeInput& input) {
    input.heads = bshd_sizes(argument, x)[2];
    const Sizes own_sizes{p.batch, p.tokens, input.heads, p.head_dim};
    describe(device, own_sizes, {argument, x, &input.x});
    describe(device, {p.head_dim}, {"weight", weight, &input.weight});
    Tensor out = allocate(x, own_sizes);
    input.out = out.mutable_data_ptr();
    return out;
  };
  Tensor q_out = bind(name, q, in.q_weight, p.q);
  OptionalTensor k_out;
  if (in.k) {
    require_dtype_of(q, "k", *in.k);
    k_out = bind("k", *in.k, in.k_weight, p.k);
    if (p.k.heads != p.q.heads) table_sizes[2] = 1;
  }
  if (q.numel() == 0 && (!k_out || k_out->numel() == 0)) return {q_out, k_out};

  p.pairing = interleaved ? Pairing::kAdjacent : Pairing::kHalves;
  if (interleaved && cos.dim() > 0 && cos.size(cos.dim() - 1) == p.head_dim / 2) {
    p.pairing = Pairing::kAdjacentCompact;
    table_sizes[3] /= 2;
  }
  describe(device, table_sizes, {"cos", cos, &p.cos});
  describe(device, table_sizes, {"sin", sin, &p.sin});
  check(op, rowwise::rope(p, device.stream()));
  return {q_out, k_out};
}

Tensor rope(const Tensor& x, const Tensor& cos, const Tensor& sin, bool interleaved) {
  return run_rope("rope", "x", x, {}, cos, sin, interleaved).first;
}

TensorPair rope_qk(const Tensor& q, const Tensor& k, const Tensor& cos, const Tensor& sin, bool interleaved,
                   bool rounds_first) {
  require(!(interleaved && rounds_first), "rounds_first", "is not for interleaved pairs");
  return both(run_rope("rope_qk", "q", q, {k, {}, {}, {}, rounds_first}, cos, sin, interleaved));
}

TensorPair norm_rope_qk(const Tensor& q, const Tensor& k, const OptionalTensor& q_weight,
                        const OptionalTensor& k_weight, const Tensor& cos, const Tensor& sin, double eps,
                        bool interleaved) {
  return both(run_rope("norm_rope_qk", "q", q, {k, q_weight, k_weight, eps}, cos, sin, interleaved));
}

Tensor rope_3d(const Tensor& x, int64_t height, int64_t width, const Sizes& axis_dims, double theta) {
  const DeviceScope device("x", x);
  const Sizes sizes = bshd_sizes("x", x);
  require(axis_dims.size() == 3, "axis_dims", "must be three widths");
  Tensor out = allocate(x, sizes);
  if (x.numel() == 0) return out;
  require(height > 0 && width > 0, "grid", "must be positive");

  rowwise::Rope3dParams p;
  p.shape = {{sizes[0], sizes[1], sizes[2]}, sizes[3]};
  describe(device, sizes, {"x", x, &p.x});
  p.out = out.mutable_data_ptr();
  p.grid[0] = sizes[1] / height / width;
  p.grid[1] = height;
  p.grid[2] = width;
  std::copy(axis_dims.begin(), axis_dims.end(), p.axis_widths);
  p.theta = static_cast<float>(theta);
  check("rope_3d", rowwise::rope_3d(p, device.stream()));
  return out;
}

std::pair<Tensor, OptionalTensor> run_rope_backward(const char* op, const char* name, const Tensor& grad_q,
                                                    const OptionalTensor& grad_k, const Tensor& cos,
                                                    const Tensor& sin, bool interleaved) {
  BackwardInputs in(name, grad_q);
  require(in.sizes.size() == 4 && (interleaved || in.sizes[3] % (2 * in.lanes) == 0), name,
          "must be [B, S, H, D], with halves of whole 16-byte vectors");
  rowwise::RopeParams p;
  p.batch = in.sizes[0];
  p.tokens = in.sizes[1];
  p.head_dim = in.sizes[3];
  const auto bind = [&](const char* argument, const Tensor& grad, rowwise::RopeInput& input) {
    require(grad.dim() == 4, argument, "must be [B, S, H, D]");
    input.heads = grad.size(2);
    const Sizes sizes{p.batch, p.tokens, input.heads, p.head_dim};
    describe(in.device, sizes, in.alike(argument, grad, &input.x));
    Tensor out = allocate(grad, sizes);
    input.out = out.mutable_data_ptr();
    return out;
  };
  std::pair<Tensor, OptionalTensor> out{bind(name, grad_q, p.q), std::nullopt};
  if (grad_k) out.second = bind("grad_k", *grad_k, p.k);
  require(p.batch * p.tokens * (p.q.heads + p.k.heads) * p.head_dim <= rowwise::kMaxBackwardElements, name,
          "has too many elements");

  const bool compact = interleaved && cos.dim() > 0 && cos.size(cos.dim() - 1) == p.head_dim / 2;
  p.pairing = compact ? Pairing::kAdjacentCompact : interleaved ? Pairing::kAdjacent : Pairing::kHalves;
  const int share = compact ? 2 : 1;
  const Sizes table{p.batch, p.tokens, !grad_k || p.k.heads == p.q.heads ? p.q.heads : 1, p.head_dim / share};
  describe(in.device, table, in.of_width("cos", cos, &p.cos, table[3], in.lanes / share));
  describe(in.device, table, in.of_width("sin", sin, &p.sin, table[3], in.lanes / share));
  require(p.cos.dtype == in.dtype || p.cos.dtype == Dtype::kFloat32, "cos",
          "must be float32, or have the dtype of the first input");
  require(p.sin.dtype == p.cos.dtype, "sin", "must have the dtype of cos");
  check(op, rowwise::rope_backward(p, in.device.stream()));
  return out;
}

Tensor rope_backward(const Tensor& grad, const Tensor& cos, const Tensor& sin, bool interleaved) {
  return run_rope_backward("rope_backward", "grad", grad, {}, cos, sin, interleaved).first;
}

TensorPair rope_qk_backward(const Tensor& grad_q, const Tensor& grad_k, const Tensor& cos, const Tensor& sin,
                            bool interleaved) {
  return both(run_rope_backward("rope_qk_backward", "grad_q", grad_q, grad_k, cos, sin, interleaved));
}
#endif

const Op kOps[] = {
    LTX_CUDA_OP(rope, "(Tensor x, Tensor cos, Tensor sin, bool interleaved) -> Tensor"),
    LTX_CUDA_OP(rope_qk,
                "(Tensor q, Tensor k, Tensor cos, Tensor sin, bool interleaved, bool rounds_first=False) "
                "-> (Tensor, Tensor)"),
    LTX_CUDA_OP(norm_rope_qk,
                "(Tensor q, Tensor k, Tensor? q_weight, Tensor? k_weight, Tensor cos, Tensor sin, "
                "float eps, bool interleaved) -> (Tensor, Tensor)"),
    LTX_CUDA_OP(rope_3d,
                "(Tensor x, SymInt height, SymInt width, SymInt[] axis_dims, float theta) -> Tensor"),
    LTX_CUDA_OP(rope_backward, "(Tensor grad, Tensor cos, Tensor sin, bool interleaved) -> Tensor"),
    LTX_CUDA_OP(rope_qk_backward,
                "(Tensor grad_q, Tensor grad_k, Tensor cos, Tensor sin, bool interleaved) "
                "-> (Tensor, Tensor)"),
};

}  // namespace
}  // namespace ltx::bindings
