#include "bindings/backward.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <deque>

#include "bindings/row_layout.h"
#include "rowwise/plan.h"

namespace ltx::bindings {
namespace {

using rowwise::Activation;
using rowwise::Operand;
using rowwise::Pairing;
using rowwise::ParamGrad;

// A call's inputs, as the kernels read them: in aligned vectors. What lies otherwise is copied, such as the
// expanded gradient of a `sum()`. It must outlive the launch.
class Inputs {
 public:
  const DeviceScope device;
  const Sizes sizes;
  const Dtype dtype;
  const int lanes;

  Inputs(const char* name, const Tensor& first)
      : device(name, first),
        sizes(sizes_of(first)),
        dtype(dtype_of(name, first)),
        lanes(vector_lanes(dtype)) {
    require(!sizes.empty() && first.numel() > 0 && sizes.back() % lanes == 0, name,
            "must have rows of whole 16-byte vectors");
    require(rowwise::fits_32_bits(first.numel() / lanes), name, "has too many elements");
  }

  // With the first input's dtype and width.
  RowInput alike(const char* name, const OptionalTensor& tensor, Operand* operand) {
    require(!tensor || dtype_of(name, *tensor) == dtype, name, "must have the dtype of the first input");
    return of_width(name, tensor, operand, sizes.back(), lanes);
  }

  RowInput of_width(const char* name, const OptionalTensor& tensor, Operand* operand, int64_t width,
                    int at_once) {
    if (!tensor) return {name, tensor, operand};
    device.require_here(name, *tensor);
    const Sizes own = sizes_of(*tensor);
    require(!own.empty() && own.back() == width, name, "has the wrong last dimension");
    const Sizes strides = broadcast_strides(name, *tensor, own);
    const int element = size_of(dtype_of(name, *tensor)),
              alignment = std::min(at_once * element, kVectorBytes);
    const bool is_ready = strides.back() == 1 &&
                          reinterpret_cast<uintptr_t>(tensor->const_data_ptr()) % alignment == 0 &&
                          std::all_of(strides.begin(), strides.end() - 1,
                                      [=](int64_t stride) { return stride * element % alignment == 0; });
    return {name, held_.emplace_back(is_ready ? *tensor : contiguous_copy(name, *tensor, own)), operand};
  }

 private:
  std::deque<Tensor> held_;  // a RowInput points into it
};

// How many runs of rows there are, if each row of `parameter` serves one.
int64_t groups_of(const char* name, const Tensor& parameter, const Sizes& sizes) {
  Sizes own = sizes_of(parameter);
  require(!own.empty() && own.size() <= sizes.size() && own.back() == sizes.back(), name,
          "must end in the width of the first input");
  own.insert(own.begin(), sizes.size() - own.size(), 1);
  const auto shared = std::mismatch(own.begin(), own.end() - 1, sizes.begin()).first;
  require(std::all_of(shared, own.end() - 1, [](int64_t size) { return size == 1; }), name,
          "must have the leading sizes of the first input, then ones");
  return parameter.numel() / sizes.back();
}

struct NormArguments {
  OptionalTensor grad, grad_sum, x, update, gate, gate_table, scale, scale_table, weight;
};

struct Parameter {
  const char* name;
  const OptionalTensor& tensor;
  ParamGrad param;
  void* rowwise::NormBackwardParams::* per_row =
      nullptr;  // where the kernel can write a gradient with no sum
};

struct NormGradients {
  OptionalTensor residual, update;
  std::vector<Tensor> parameters;
};

// Bit i of `wanted` asks for the gradient of parameter i; the others are empty.
NormGradients run_norm(const char* op, const NormArguments& a, std::initializer_list<Parameter> parameters,
                       double eps, bool centered, int64_t wanted) {
  const Tensor& first = a.grad ? *a.grad : *a.grad_sum;
  Inputs in("grad", first);
  const Sizes one_row{in.sizes.back()};
  rowwise::NormBackwardParams p;
  const RowLayout layout(in.device, in.sizes, RowLayout::Width::kLastDimension,
                         {in.alike("grad", a.grad, &p.grad), in.alike("grad_sum", a.grad_sum, &p.grad_sum),
                          in.alike("x", a.x, &p.sum), in.alike("update", a.update, &p.update),
                          in.alike("gate", a.gate, &p.gate), in.alike("scale", a.scale, &p.scale)});
  describe(in.device, one_row, in.alike("gate_table", a.gate_table, &p.gate_table));
  describe(in.device, one_row, in.alike("scale_table", a.scale_table, &p.scale_table));
  describe(in.device, one_row, in.of_width("weight", a.weight, &p.weight, one_row[0], in.lanes));
  p.shape = layout.shape();
  p.eps = static_cast<float>(eps);
  p.centered = centered;

  NormGradients out;
  if (a.grad) p.grad_residual = out.residual.emplace(allocate(first, in.sizes)).mutable_data_ptr();
  if (a.gate) p.grad_update = out.update.emplace(allocate(first, in.sizes)).mutable_data_ptr();
  rowwise::Reductions reductions;
  for (const Parameter& each : parameters) {
    if ((wanted >> out.parameters.size() & 1) == 0) {
      out.parameters.push_back(allocate(first, {0}));
      continue;
    }
    require(each.tensor.has_value(), each.name, "must be given if its gradient is wanted");
    require(each.param != rowwise::kGate || a.update, "update", "must be given for the gate's gradient");
    const int64_t groups = groups_of(each.name, *each.tensor, in.sizes);
    const Dtype dtype = dtype_of(each.name, *each.tensor);
    void* data =
        out.parameters.emplace_back(allocate(first, sizes_of(*each.tensor), dtype)).mutable_data_ptr();
    if (each.per_row != nullptr && groups == p.shape.rows()) {
      p.*each.per_row = data;
    } else {
      reductions.items[reductions.count++] = {each.param, groups, data, dtype};
    }
  }

  const rowwise::NormBackwardPlan plan = rowwise::plan_norm_backward(p, reductions, in.device.facts(0));
  check(op, plan.status);
  Tensor workspace = allocate(first, {plan.workspace_floats}, Dtype::kFloat32);
  check(op, rowwise::norm_backward(p, reductions, plan, floats_of(workspace), in.device.stream()));
  return out;
}

// The gradients of x, and of `up` if it is given. If the two are `halves` of one tensor, so are these.
std::pair<Tensor, OptionalTensor> run_activation(const char* op, const Tensor& grad, const char* name,
                                                 const Tensor& x, const OptionalTensor& up,
                                                 Activation activation, bool halves = false) {
  Inputs in("grad", grad);
  rowwise::ActivationBackwardParams p;
  const RowLayout layout(
      in.device, in.sizes, halves ? RowLayout::Width::kLastDimension : RowLayout::Width::kLongest,
      {in.alike("grad", grad, &p.grad), in.alike(name, x, &p.x), in.alike("up", up, &p.factor)});
  p.shape = layout.shape();
  p.activation = activation;

  Sizes sizes = in.sizes;
  if (halves) sizes.back() *= 2;
  std::pair<Tensor, OptionalTensor> out{allocate(grad, sizes), std::nullopt};
  p.out_width = halves ? sizes.back() : p.shape.width;
  p.grad_x = out.first.mutable_data_ptr();
  if (halves) {
    p.grad_factor = p.grad_x;
    p.grad_x = static_cast<char*>(p.grad_factor) + p.shape.width * size_of(in.dtype);
  } else if (up) {
    p.grad_factor = out.second.emplace(allocate(grad, sizes)).mutable_data_ptr();
  }
  check(op, rowwise::activation_backward(p, in.device.stream()));
  return out;
}

std::pair<Tensor, OptionalTensor> run_rope(const char* op, const char* name, const Tensor& grad_q,
                                           const OptionalTensor& grad_k, const Tensor& cos, const Tensor& sin,
                                           bool interleaved) {
  Inputs in(name, grad_q);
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
  require(rowwise::fits_32_bits(p.batch * p.tokens * (p.q.heads + p.k.heads) * (p.head_dim / in.lanes)), name,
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

Activation gelu_of(bool tanh) {
  return tanh ? Activation::kGeluTanh : Activation::kGelu;
}

}  // namespace

std::tuple<Tensor, Tensor, Tensor> norm_backward(const Tensor& grad, const OptionalTensor& grad_sum,
                                                 const Tensor& x, const OptionalTensor& weight,
                                                 const OptionalTensor& bias, double eps, bool centered,
                                                 int64_t wanted) {
  const NormGradients out = run_norm("norm_backward", {grad, grad_sum, x, {}, {}, {}, {}, {}, weight},
                                     {{"weight", weight, rowwise::kWeight}, {"bias", bias, rowwise::kShift}},
                                     eps, centered, wanted);
  return {*out.residual, out.parameters[0], out.parameters[1]};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> adaln_backward(
    const Tensor& grad, const OptionalTensor& grad_sum, const Tensor& x, const OptionalTensor& update,
    const OptionalTensor& gate, const OptionalTensor& gate_table, const Tensor& scale,
    const OptionalTensor& scale_table, const Tensor& shift, const OptionalTensor& shift_table,
    const OptionalTensor& weight, double eps, bool centered, int64_t wanted) {
  require(gate || (!gate_table && !update), "gate", "must be given with its table and the update");
  const NormGradients out =
      run_norm("adaln_backward", {grad, grad_sum, x, update, gate, gate_table, scale, scale_table, weight},
               {{"gate", gate, rowwise::kGate, &rowwise::NormBackwardParams::grad_gate},
                {"gate_table", gate_table, rowwise::kGate},
                {"scale", scale, rowwise::kScale, &rowwise::NormBackwardParams::grad_scale},
                {"scale_table", scale_table, rowwise::kScale},
                {"shift", shift, rowwise::kShift},
                {"shift_table", shift_table, rowwise::kShift},
                {"weight", weight, rowwise::kWeight}},
               eps, centered, wanted);
  const std::vector<Tensor>& of = out.parameters;
  return {out.update ? *out.update : allocate(grad, {0}),
          *out.residual,
          of[0],
          of[1],
          of[2],
          of[3],
          of[4],
          of[5],
          of[6]};
}

std::tuple<Tensor, Tensor, Tensor> gated_add_backward(const Tensor& grad, const OptionalTensor& update,
                                                      const Tensor& gate, const Tensor& gate_table,
                                                      int64_t wanted) {
  const NormGradients out =
      run_norm("gated_add_backward", {{}, grad, {}, update, gate, gate_table, {}, {}, {}},
               {{"gate", gate, rowwise::kGate, &rowwise::NormBackwardParams::grad_gate},
                {"gate_table", gate_table, rowwise::kGate}},
               0.0, false, wanted);
  return {*out.update, out.parameters[0], out.parameters[1]};
}

Tensor gelu_backward(const Tensor& grad, const Tensor& x, bool tanh) {
  return run_activation("gelu_backward", grad, "x", x, {}, gelu_of(tanh)).first;
}

Tensor silu_backward(const Tensor& grad, const Tensor& x) {
  return run_activation("silu_backward", grad, "x", x, {}, Activation::kSilu).first;
}

TensorPair swiglu_backward(const Tensor& grad, const Tensor& gate, const Tensor& up) {
  const auto out = run_activation("swiglu_backward", grad, "gate", gate, up, Activation::kSilu);
  return {out.first, *out.second};
}

Tensor geglu_backward(const Tensor& grad, const Tensor& x, bool tanh) {
  const int64_t last = x.dim() - 1;
  require(last >= 0 && x.size(last) % 2 == 0, "x", "must have an even last dimension");
  const int64_t half = x.size(last) / 2;
  Tensor whole = x;
  return run_activation("geglu_backward", grad, "x", torch::stable::narrow(whole, last, half, half),
                        torch::stable::narrow(whole, last, 0, half), gelu_of(tanh), true)
      .first;
}

Tensor rope_backward(const Tensor& grad, const Tensor& cos, const Tensor& sin, bool interleaved) {
  return run_rope("rope_backward", "grad", grad, {}, cos, sin, interleaved).first;
}

TensorPair rope_qk_backward(const Tensor& grad_q, const Tensor& grad_k, const Tensor& cos, const Tensor& sin,
                            bool interleaved) {
  const auto out = run_rope("rope_qk_backward", "grad_q", grad_q, grad_k, cos, sin, interleaved);
  return {out.first, *out.second};
}

}  // namespace ltx::bindings
