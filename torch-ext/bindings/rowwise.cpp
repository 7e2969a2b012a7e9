#include "bindings/rowwise.h"

#include <algorithm>

#include "bindings/norm_inputs.h"

namespace ltx::bindings {
namespace {

using rowwise::Activation;
using rowwise::Pairing;

void require_dtype_of(const Tensor& first, const char* argument, const Tensor& tensor) {
  require(tensor.scalar_type() == first.scalar_type(), argument, "must have the dtype of the first input");
}

// Returns the normalised rows, and the sum if there is a residual.
std::pair<Tensor, OptionalTensor> run_norm(const char* op, const Tensor& x, const NormInputs& in, double eps,
                                           bool centered) {
  const DeviceScope device("x", x);
  const Sizes sizes = sizes_of(x);
  require(!sizes.empty(), "x", "must have at least one dimension");
  Tensor out = allocate(x, sizes);
  OptionalTensor sum;
  if (in.residual) {
    require_dtype_of(x, "residual", *in.residual);
    sum = allocate(x, sizes);
  }
  if (x.numel() == 0) return {out, sum};

  rowwise::NormParams p;
  const RowLayout layout = in.describe_with(device, x, p);
  p.sum = sum ? sum->mutable_data_ptr() : nullptr;
  p.out = out.mutable_data_ptr();
  p.eps = static_cast<float>(eps);
  p.centered = centered;
  check(op, rowwise::norm(p, device.stream()));
  return {out, sum};
}

Tensor run_activation(const char* op, const char* name, const Tensor& x, const OptionalTensor& up,
                      Activation activation) {
  const DeviceScope device(name, x);
  const Sizes sizes = sizes_of(x);
  if (up) require_dtype_of(x, "up", *up);
  Tensor out = allocate(x, sizes);
  if (x.numel() == 0) return out;

  rowwise::ActivationParams p;
  const RowLayout layout(device, sizes, RowLayout::Width::kLongest, {{name, x, &p.x}, {"up", up, &p.factor}});
  p.shape = layout.shape();
  p.out = out.mutable_data_ptr();
  p.activation = activation;
  check(op, rowwise::activate(p, device.stream()));
  return out;
}

Sizes bshd_sizes(const char* argument, const Tensor& x) {
  const Sizes sizes = sizes_of(x);
  require(sizes.size() == 4 && sizes[3] % 2 == 0, argument, "must be [B, S, H, D] with an even D");
  return sizes;
}

struct RopeInputs {
  OptionalTensor k, q_weight, k_weight;
  std::optional<double> eps;  // given if a norm comes first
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

TensorPair both(const std::pair<Tensor, OptionalTensor>& results) {
  return {results.first, *results.second};
}

}  // namespace

Tensor rmsnorm(const Tensor& x, const OptionalTensor& weight, double eps) {
  NormInputs in;
  in.weight = weight;
  return run_norm("rmsnorm", x, in, eps, false).first;
}

TensorPair add_rmsnorm(const Tensor& x, const Tensor& residual, const OptionalTensor& weight, double eps) {
  NormInputs in;
  in.residual = residual;
  in.weight = weight;
  return both(run_norm("add_rmsnorm", x, in, eps, false));
}

Tensor layernorm(const Tensor& x, const OptionalTensor& weight, const OptionalTensor& bias, double eps) {
  NormInputs in;
  in.weight = weight;
  in.bias = bias;
  return run_norm("layernorm", x, in, eps, true).first;
}

Tensor adaln(const Tensor& x, const Tensor& scale, const OptionalTensor& scale_table, const Tensor& shift,
             const OptionalTensor& shift_table, const OptionalTensor& weight, double eps, bool centered) {
  const NormInputs in{{}, {}, {}, weight, {}, scale, scale_table, shift, shift_table};
  return run_norm("adaln", x, in, eps, centered).first;
}

TensorPair add_adaln(const Tensor& x, const Tensor& residual, const OptionalTensor& gate,
                     const OptionalTensor& gate_table, const Tensor& scale, const OptionalTensor& scale_table,
                     const Tensor& shift, const OptionalTensor& shift_table, const OptionalTensor& weight,
                     double eps, bool centered) {
  const NormInputs in{residual, gate, gate_table, weight, {}, scale, scale_table, shift, shift_table};
  return both(run_norm("add_adaln", x, in, eps, centered));
}

Tensor gelu(const Tensor& x, bool tanh) {
  return run_activation("gelu", "x", x, {}, tanh ? Activation::kGeluTanh : Activation::kGelu);
}

Tensor silu(const Tensor& x) {
  return run_activation("silu", "x", x, {}, Activation::kSilu);
}

Tensor swiglu(const Tensor& gate, const Tensor& up) {
  return run_activation("swiglu", "gate", gate, up, Activation::kSilu);
}

Tensor geglu(const Tensor& x, bool tanh) {
  const DeviceScope device("x", x);
  const Sizes sizes = sizes_of(x);
  require(!sizes.empty() && sizes.back() % 2 == 0, "x", "must have an even last dimension");
  Sizes out_sizes = sizes;
  out_sizes.back() /= 2;
  Tensor out = allocate(x, out_sizes);
  if (x.numel() == 0) return out;

  rowwise::ActivationParams p;
  const RowLayout layout(device, sizes, RowLayout::Width::kLastDimension, {{"x", x, &p.factor}});
  p.shape = layout.shape();
  p.shape.width /= 2;
  p.x = p.factor;
  p.x.data = static_cast<const char*>(p.x.data) + p.shape.width * p.x.column_stride;
  p.out = out.mutable_data_ptr();
  p.activation = tanh ? Activation::kGeluTanh : Activation::kGelu;
  check("geglu", rowwise::activate(p, device.stream()));
  return out;
}

Tensor gated_add(const Tensor& x, const Tensor& residual, const Tensor& gate, const Tensor& gate_table) {
  const DeviceScope device("x", x);
  const Sizes sizes = sizes_of(x);
  require_dtype_of(x, "residual", residual);
  require_dtype_of(x, "gate", gate);
  require_dtype_of(x, "gate_table", gate_table);
  Tensor out = allocate(x, sizes);
  if (x.numel() == 0) return out;

  rowwise::GatedAddParams p;
  const RowLayout layout(device, sizes, RowLayout::Width::kLongest,
                         {{"x", x, &p.x},
                          {"residual", residual, &p.residual},
                          {"gate", gate, &p.gate},
                          {"gate_table", gate_table, &p.gate_table}});
  p.shape = layout.shape();
  p.out = out.mutable_data_ptr();
  check("gated_add", rowwise::gated_add(p, device.stream()));
  return out;
}

Tensor rope(const Tensor& x, const Tensor& cos, const Tensor& sin, bool interleaved) {
  return run_rope("rope", "x", x, {}, cos, sin, interleaved).first;
}

TensorPair rope_qk(const Tensor& q, const Tensor& k, const Tensor& cos, const Tensor& sin, bool interleaved) {
  return both(run_rope("rope_qk", "q", q, {k, {}, {}, {}}, cos, sin, interleaved));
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

}  // namespace ltx::bindings
