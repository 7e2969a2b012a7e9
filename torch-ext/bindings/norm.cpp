// The norms and the gated residual add, forward and backward.
#include <algorithm>

#include "bindings/backward_inputs.h"
#include "bindings/library.h"
#include "bindings/norm_inputs.h"

namespace ltx::bindings {
namespace {

#if defined(CUDA_KERNEL)
// Returns the normalised rows, and the sum if there is a residual.
std::pair<Tensor, OptionalTensor> run_norm(const char* op, const Tensor& x, const NormInputs& in, double eps,
                                           bool centered, bool rounds_first = false) {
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
  p.rounds_first = rounds_first;
  check(op, rowwise::norm(p, device.stream()));
  return {out, sum};
}

Tensor rmsnorm(const Tensor& x, const OptionalTensor& weight, double eps, bool rounds_first) {
  NormInputs in;
  in.weight = weight;
  return run_norm("rmsnorm", x, in, eps, false, rounds_first).first;
}

TensorPair add_rmsnorm(const Tensor& x, const Tensor& residual, const OptionalTensor& weight, double eps,
                       bool rounds_first) {
  NormInputs in;
  in.residual = residual;
  in.weight = weight;
  return both(run_norm("add_rmsnorm", x, in, eps, false, rounds_first));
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

struct NormBackwardInputs {
  OptionalTensor grad, grad_sum, x, update, gate, gate_table, scale, scale_table, weight;
};

struct Parameter {
  const char* name;
  const OptionalTensor& tensor;
  rowwise::ParamGrad param;
  void* rowwise::NormBackwardParams::* per_row =
      nullptr;  // where the kernel can write a gradient with no sum
};

struct NormGradients {
  OptionalTensor residual, update;
  std::vector<Tensor> parameters;
};

// Bit i of `wanted` asks for the gradient of parameter i; the others are empty.
NormGradients run_norm_backward(const char* op, const NormBackwardInputs& a,
                                std::initializer_list<Parameter> parameters, double eps, bool centered,
                                int64_t wanted) {
  const Tensor& first = a.grad ? *a.grad : *a.grad_sum;
  BackwardInputs in("grad", first);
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

std::tuple<Tensor, Tensor, Tensor> norm_backward(const Tensor& grad, const OptionalTensor& grad_sum,
                                                 const Tensor& x, const OptionalTensor& weight,
                                                 const OptionalTensor& bias, double eps, bool centered,
                                                 int64_t wanted) {
  const NormGradients out = run_norm_backward(
      "norm_backward", {grad, grad_sum, x, {}, {}, {}, {}, {}, weight},
      {{"weight", weight, rowwise::kWeight}, {"bias", bias, rowwise::kShift}}, eps, centered, wanted);
  return {*out.residual, out.parameters[0], out.parameters[1]};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> adaln_backward(
    const Tensor& grad, const OptionalTensor& grad_sum, const Tensor& x, const OptionalTensor& update,
    const OptionalTensor& gate, const OptionalTensor& gate_table, const Tensor& scale,
    const OptionalTensor& scale_table, const Tensor& shift, const OptionalTensor& shift_table,
    const OptionalTensor& weight, double eps, bool centered, int64_t wanted) {
  require(gate || (!gate_table && !update), "gate", "must be given with its table and the update");
  const NormGradients out = run_norm_backward(
      "adaln_backward", {grad, grad_sum, x, update, gate, gate_table, scale, scale_table, weight},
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
      run_norm_backward("gated_add_backward", {{}, grad, {}, update, gate, gate_table, {}, {}, {}},
                        {{"gate", gate, rowwise::kGate, &rowwise::NormBackwardParams::grad_gate},
                         {"gate_table", gate_table, rowwise::kGate}},
                        0.0, false, wanted);
  return {*out.update, out.parameters[0], out.parameters[1]};
}
#endif

const Op kOps[] = {
    LTX_CUDA_OP(rmsnorm, "(Tensor x, Tensor? weight, float eps, bool rounds_first=False) -> Tensor"),
    LTX_CUDA_OP(add_rmsnorm,
                "(Tensor x, Tensor residual, Tensor? weight, float eps, bool rounds_first=False) -> (Tensor, "
                "Tensor)"),
    LTX_CUDA_OP(layernorm, "(Tensor x, Tensor? weight, Tensor? bias, float eps) -> Tensor"),
    LTX_CUDA_OP(adaln,
                "(Tensor x, Tensor scale, Tensor? scale_table, Tensor shift, Tensor? shift_table, "
                "Tensor? weight, float eps, bool centered) -> Tensor"),
    LTX_CUDA_OP(add_adaln,
                "(Tensor x, Tensor residual, Tensor? gate, Tensor? gate_table, Tensor scale, "
                "Tensor? scale_table, Tensor shift, Tensor? shift_table, Tensor? weight, float eps, "
                "bool centered) -> (Tensor, Tensor)"),
    LTX_CUDA_OP(gated_add, "(Tensor x, Tensor residual, Tensor gate, Tensor gate_table) -> Tensor"),
    LTX_CUDA_OP(norm_backward,
                "(Tensor grad, Tensor? grad_sum, Tensor x, Tensor? weight, Tensor? bias, float eps, "
                "bool centered, int wanted) -> (Tensor, Tensor, Tensor)"),
    LTX_CUDA_OP(adaln_backward,
                "(Tensor grad, Tensor? grad_sum, Tensor x, Tensor? update, Tensor? gate, "
                "Tensor? gate_table, Tensor scale, Tensor? scale_table, Tensor shift, Tensor? shift_table, "
                "Tensor? weight, float eps, bool centered, int wanted) "
                "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"),
    LTX_CUDA_OP(gated_add_backward,
                "(Tensor grad, Tensor? update, Tensor gate, Tensor gate_table, int wanted) "
                "-> (Tensor, Tensor, Tensor)"),
};

}  // namespace
}  // namespace ltx::bindings
