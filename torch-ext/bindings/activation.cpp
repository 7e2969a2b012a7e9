// The activations, gated or not, forward and backward.
#include <torch/csrc/stable/ops.h>

#include "bindings/backward_inputs.h"
#include "bindings/library.h"

namespace ltx::bindings {
namespace {

#if defined(CUDA_KERNEL)
using rowwise::Activation;

Activation gelu_of(bool tanh) {
  return tanh ? Activation::kGeluTanh : Activation::kGelu;
}

Tensor run_activation(const char* op, const char* name, const Tensor& x, const OptionalTensor& up,
                      Activation activation, bool rounds_first = false) {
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
  p.rounds_first = rounds_first;
  check(op, rowwise::activate(p, device.stream()));
  return out;
}

Tensor gelu(const Tensor& x, bool tanh) {
  return run_activation("gelu", "x", x, {}, gelu_of(tanh));
}

Tensor silu(const Tensor& x) {
  return run_activation("silu", "x", x, {}, Activation::kSilu);
}

Tensor swiglu(const Tensor& gate, const Tensor& up, bool rounds_first) {
  return run_activation("swiglu", "gate", gate, up, Activation::kSilu, rounds_first);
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
  p.activation = gelu_of(tanh);
  check("geglu", rowwise::activate(p, device.stream()));
  return out;
}

// The gradients of x, and of `up` if it is given. If the two are `halves` of one tensor, so are these.
std::pair<Tensor, OptionalTensor> run_activation_backward(const char* op, const Tensor& grad,
                                                          const char* name, const Tensor& x,
                                                          const OptionalTensor& up, Activation activation,
                                                          bool halves = false) {
  BackwardInputs in("grad", grad);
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

Tensor gelu_backward(const Tensor& grad, const Tensor& x, bool tanh) {
  return run_activation_backward("gelu_backward", grad, "x", x, {}, gelu_of(tanh)).first;
}

Tensor silu_backward(const Tensor& grad, const Tensor& x) {
  return run_activation_backward("silu_backward", grad, "x", x, {}, Activation::kSilu).first;
}

TensorPair swiglu_backward(const Tensor& grad, const Tensor& gate, const Tensor& up) {
  return both(run_activation_backward("swiglu_backward", grad, "gate", gate, up, Activation::kSilu));
}

Tensor geglu_backward(const Tensor& grad, const Tensor& x, bool tanh) {
  const int64_t last = x.dim() - 1;
  require(last >= 0 && x.size(last) % 2 == 0, "x", "must have an even last dimension");
  const int64_t half = x.size(last) / 2;
  Tensor whole = x;
  return run_activation_backward("geglu_backward", grad, "x", torch::stable::narrow(whole, last, half, half),
                                 torch::stable::narrow(whole, last, 0, half), gelu_of(tanh), true)
      .first;
}
#endif

const Op kOps[] = {
    LTX_CUDA_OP(gelu, "(Tensor x, bool tanh) -> Tensor"),
    LTX_CUDA_OP(geglu, "(Tensor x, bool tanh) -> Tensor"),
    LTX_CUDA_OP(silu, "(Tensor x) -> Tensor"),
    LTX_CUDA_OP(swiglu, "(Tensor gate, Tensor up, bool rounds_first=False) -> Tensor"),
    LTX_CUDA_OP(gelu_backward, "(Tensor grad, Tensor x, bool tanh) -> Tensor"),
    LTX_CUDA_OP(geglu_backward, "(Tensor grad, Tensor x, bool tanh) -> Tensor"),
    LTX_CUDA_OP(silu_backward, "(Tensor grad, Tensor x) -> Tensor"),
    LTX_CUDA_OP(swiglu_backward, "(Tensor grad, Tensor gate, Tensor up) -> (Tensor, Tensor)"),
};

}  // namespace
}  // namespace ltx::bindings
