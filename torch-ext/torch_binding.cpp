// Schemas and CUDA kernels of all ops. The Python package adds their CPU kernels, fakes and gradients.
#include <torch/csrc/stable/library.h>

#include "bindings/attention.h"
#include "bindings/backward.h"
#include "bindings/conv.h"
#include "bindings/decode.h"
#include "bindings/gemm.h"
#include "bindings/gemm_fp8.h"
#include "bindings/graph.h"
#include "bindings/qr.h"
#include "bindings/qr_plan.h"
#include "bindings/quantize.h"
#include "bindings/rowwise.h"
#include "host/device_facts.h"
#include "registration.h"

STABLE_TORCH_LIBRARY_EXPAND(TORCH_EXTENSION_NAME, ops) {
  ops.def("rmsnorm(Tensor x, Tensor? weight, float eps) -> Tensor");
  ops.def("add_rmsnorm(Tensor x, Tensor residual, Tensor? weight, float eps) -> (Tensor, Tensor)");
  ops.def("layernorm(Tensor x, Tensor? weight, Tensor? bias, float eps) -> Tensor");
  ops.def(
      "adaln(Tensor x, Tensor scale, Tensor? scale_table, Tensor shift, Tensor? shift_table, Tensor? weight, "
      "float eps, bool centered) -> Tensor");
  ops.def(
      "add_adaln(Tensor x, Tensor residual, Tensor? gate, Tensor? gate_table, Tensor scale, Tensor? "
      "scale_table, "
      "Tensor shift, Tensor? shift_table, Tensor? weight, float eps, bool centered) -> (Tensor, Tensor)");

  ops.def("gelu(Tensor x, bool tanh) -> Tensor");
  ops.def("geglu(Tensor x, bool tanh) -> Tensor");
  ops.def("silu(Tensor x) -> Tensor");
  ops.def("swiglu(Tensor gate, Tensor up) -> Tensor");
  ops.def("gated_add(Tensor x, Tensor residual, Tensor gate, Tensor gate_table) -> Tensor");

  ops.def("rope(Tensor x, Tensor cos, Tensor sin, bool interleaved) -> Tensor");
  ops.def("rope_qk(Tensor q, Tensor k, Tensor cos, Tensor sin, bool interleaved) -> (Tensor, Tensor)");
  ops.def(
      "norm_rope_qk(Tensor q, Tensor k, Tensor? q_weight, Tensor? k_weight, Tensor cos, Tensor sin, float "
      "eps, "
      "bool interleaved) -> (Tensor, Tensor)");
  ops.def("rope_3d(Tensor x, SymInt height, SymInt width, SymInt[] axis_dims, float theta) -> Tensor");

  ops.def(
      "norm_backward(Tensor grad, Tensor? grad_sum, Tensor x, Tensor? weight, Tensor? bias, float eps, "
      "bool centered, int wanted) -> (Tensor, Tensor, Tensor)");
  ops.def(
      "adaln_backward(Tensor grad, Tensor? grad_sum, Tensor x, Tensor? update, Tensor? gate, "
      "Tensor? gate_table, Tensor scale, Tensor? scale_table, Tensor shift, Tensor? shift_table, "
      "Tensor? weight, float eps, bool centered, int wanted) "
      "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)");
  ops.def(
      "gated_add_backward(Tensor grad, Tensor? update, Tensor gate, Tensor gate_table, int wanted) "
      "-> (Tensor, Tensor, Tensor)");
  ops.def("gelu_backward(Tensor grad, Tensor x, bool tanh) -> Tensor");
  ops.def("geglu_backward(Tensor grad, Tensor x, bool tanh) -> Tensor");
  ops.def("silu_backward(Tensor grad, Tensor x) -> Tensor");
  ops.def("swiglu_backward(Tensor grad, Tensor gate, Tensor up) -> (Tensor, Tensor)");
  ops.def("rope_backward(Tensor grad, Tensor cos, Tensor sin, bool interleaved) -> Tensor");
  ops.def(
      "rope_qk_backward(Tensor grad_q, Tensor grad_k, Tensor cos, Tensor sin, bool interleaved) "
      "-> (Tensor, Tensor)");

  ops.def(
      "attention(Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? kv_lengths, float scale, bool causal, "
      "SymInt window, bool return_lse, int arch) -> (Tensor, Tensor)");
  ops.def(
      "attention_plan(int batch, int queries, int keys, int heads, int kv_heads, int head_size, int dtype, "
      "int arch, int multiprocessors) -> (int, int, int)");

  ops.def(
      "linear(Tensor x, Tensor weight, Tensor? bias, int activation, Tensor? gate, Tensor? gate_table, "
      "Tensor? residual, int arch) -> Tensor");
  ops.def(
      "linear_qkv(Tensor x, Tensor q_weight, Tensor? q_bias, Tensor k_weight, Tensor? k_bias, Tensor "
      "v_weight, Tensor? v_bias, int arch) -> (Tensor, Tensor, Tensor)");
  ops.def(
      "linear_kv(Tensor x, Tensor k_weight, Tensor? k_bias, Tensor v_weight, Tensor? v_bias, int arch) "
      "-> (Tensor, Tensor)");
  ops.def(
      "linear_glu(Tensor x, Tensor gate_weight, Tensor? gate_bias, Tensor up_weight, Tensor? up_bias, int "
      "activation, int arch) -> Tensor");
  ops.def(
      "linear_plan(int tokens, int features, int depth, int dtype, int arch, int multiprocessors) -> (int, "
      "int, int)");

  ops.def(
      "norm_linear_glu(Tensor x, Tensor norm_weight, float eps, Tensor gate_weight, Tensor? gate_bias, "
      "Tensor up_weight, Tensor? up_bias, int activation) -> Tensor");
  ops.def(
      "norm_qkv_append(Tensor x, Tensor norm_weight, float eps, Tensor q_weight, Tensor? q_bias, "
      "Tensor k_weight, Tensor? k_bias, Tensor v_weight, Tensor? v_bias, Tensor? q_norm_weight, "
      "Tensor? k_norm_weight, float head_eps, Tensor cos, Tensor sin, Tensor(a!) keys, Tensor(b!) values, "
      "Tensor kv_lengths) -> Tensor");

  ops.def("quantize(Tensor x) -> (Tensor, Tensor, Tensor)");
  ops.def("quantize_stack(Tensor[] matrices) -> (Tensor, Tensor, Tensor)");
  ops.def("rmsnorm_fp8(Tensor x, Tensor? weight, float eps) -> (Tensor, Tensor, Tensor)");
  ops.def(
      "add_rmsnorm_fp8(Tensor x, Tensor residual, Tensor? weight, float eps) "
      "-> (Tensor, Tensor, Tensor, Tensor)");
  ops.def(
      "adaln_fp8(Tensor x, Tensor scale, Tensor scale_table, Tensor shift, Tensor shift_table, "
      "Tensor? weight, float eps) -> (Tensor, Tensor, Tensor)");
  ops.def(
      "attention_fp8(Tensor q, Tensor k, Tensor v, Tensor? mask, float scale, bool causal) -> (Tensor, "
      "Tensor)");
  ops.def(
      "linear_fp8(Tensor x, Tensor? x_scales, Tensor weight, Tensor? weight_scales, Tensor? bias, "
      "int activation, Tensor? gate, Tensor? gate_table, Tensor? residual, bool float16) -> Tensor");
  ops.def(
      "linear_qkv_fp8(Tensor x, Tensor? x_scales, Tensor q_weight, Tensor? q_scales, Tensor? q_bias, "
      "Tensor k_weight, Tensor? k_scales, Tensor? k_bias, Tensor v_weight, Tensor? v_scales, Tensor? v_bias, "
      "bool float16) -> (Tensor, Tensor, Tensor)");
  ops.def(
      "linear_glu_fp8(Tensor x, Tensor? x_scales, Tensor gate_weight, Tensor? gate_scales, Tensor? "
      "gate_bias, "
      "Tensor up_weight, Tensor? up_scales, Tensor? up_bias, int activation, bool float16) -> Tensor");
  ops.def(
      "linear_to_fp8(Tensor x, Tensor? x_scales, Tensor? x_norms, Tensor weight, Tensor? weight_scales, "
      "Tensor? weight_norms, Tensor? bias, int activation, bool float16) -> (Tensor, Tensor)");

  ops.def("pad_frames(Tensor x, Tensor? bias, Tensor? residual, int before, int after) -> Tensor");
  ops.def(
      "norm_pad_frames(Tensor x, Tensor? bias, Tensor? residual, Tensor? weight, Tensor? scale, "
      "Tensor? shift, float eps, int before, int after, bool return_sum) -> (Tensor, Tensor)");
  ops.def("depth_to_space(Tensor x, Tensor? bias, Tensor? residual) -> Tensor");
  ops.def("transpose_filters(Tensor weight) -> Tensor");
  ops.def(
      "group_norm(Tensor x, Tensor? offset, Tensor? weight, Tensor? bias, int groups, float eps, bool silu) "
      "-> Tensor");

  ops.def("geqrf(Tensor a, int arch) -> (Tensor, Tensor)");
  ops.def("qr(Tensor a, int mode, int arch) -> (Tensor, Tensor)");
  ops.def(
      "qr_plan(int batch, int rows, int columns, int q_columns, int arch, int multiprocessors) "
      "-> (int, int, int, int)");

  ops.def("begin_recording(Tensor beside) -> ()");
  ops.def("end_recording(Tensor beside) -> int");
  ops.def("replay_graph(Tensor beside, int graph) -> ()");
  ops.def("destroy_graph(int graph) -> ()");

  ops.def("arch_limit() -> int");
}

static int64_t arch_limit() {
#if defined(CUDA_KERNEL)
  return ltx::arch_limit();
#else
  return 0;
#endif
}

STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CompositeExplicitAutograd, ops) {
  ops.impl("arch_limit", TORCH_BOX(&arch_limit));
  ops.impl("attention_plan", TORCH_BOX(&ltx::bindings::attention_plan));
  ops.impl("linear_plan", TORCH_BOX(&ltx::bindings::linear_plan));
  ops.impl("qr_plan", TORCH_BOX(&ltx::bindings::qr_plan));
#if defined(CUDA_KERNEL)
  ops.impl("destroy_graph", TORCH_BOX(&ltx::bindings::destroy_graph));
#endif
}

#if defined(CUDA_KERNEL)
STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CUDA, ops) {
  using namespace ltx;
  ops.impl("rmsnorm", TORCH_BOX(&bindings::rmsnorm));
  ops.impl("add_rmsnorm", TORCH_BOX(&bindings::add_rmsnorm));
  ops.impl("layernorm", TORCH_BOX(&bindings::layernorm));
  ops.impl("adaln", TORCH_BOX(&bindings::adaln));
  ops.impl("add_adaln", TORCH_BOX(&bindings::add_adaln));
  ops.impl("gelu", TORCH_BOX(&bindings::gelu));
  ops.impl("geglu", TORCH_BOX(&bindings::geglu));
  ops.impl("silu", TORCH_BOX(&bindings::silu));
  ops.impl("swiglu", TORCH_BOX(&bindings::swiglu));
  ops.impl("gated_add", TORCH_BOX(&bindings::gated_add));
  ops.impl("rope", TORCH_BOX(&bindings::rope));
  ops.impl("rope_qk", TORCH_BOX(&bindings::rope_qk));
  ops.impl("norm_rope_qk", TORCH_BOX(&bindings::norm_rope_qk));
  ops.impl("rope_3d", TORCH_BOX(&bindings::rope_3d));
  ops.impl("norm_backward", TORCH_BOX(&bindings::norm_backward));
  ops.impl("adaln_backward", TORCH_BOX(&bindings::adaln_backward));
  ops.impl("gated_add_backward", TORCH_BOX(&bindings::gated_add_backward));
  ops.impl("gelu_backward", TORCH_BOX(&bindings::gelu_backward));
  ops.impl("geglu_backward", TORCH_BOX(&bindings::geglu_backward));
  ops.impl("silu_backward", TORCH_BOX(&bindings::silu_backward));
  ops.impl("swiglu_backward", TORCH_BOX(&bindings::swiglu_backward));
  ops.impl("rope_backward", TORCH_BOX(&bindings::rope_backward));
  ops.impl("rope_qk_backward", TORCH_BOX(&bindings::rope_qk_backward));
  ops.impl("attention", TORCH_BOX(&bindings::attention));
  ops.impl("linear", TORCH_BOX(&bindings::linear));
  ops.impl("linear_qkv", TORCH_BOX(&bindings::linear_qkv));
  ops.impl("linear_kv", TORCH_BOX(&bindings::linear_kv));
  ops.impl("linear_glu", TORCH_BOX(&bindings::linear_glu));
  ops.impl("norm_linear_glu", TORCH_BOX(&bindings::norm_linear_glu));
  ops.impl("norm_qkv_append", TORCH_BOX(&bindings::norm_qkv_append));
  ops.impl("quantize", TORCH_BOX(&bindings::quantize));
  ops.impl("quantize_stack", TORCH_BOX(&bindings::quantize_stack));
  ops.impl("rmsnorm_fp8", TORCH_BOX(&bindings::rmsnorm_fp8));
  ops.impl("add_rmsnorm_fp8", TORCH_BOX(&bindings::add_rmsnorm_fp8));
  ops.impl("adaln_fp8", TORCH_BOX(&bindings::adaln_fp8));
  ops.impl("attention_fp8", TORCH_BOX(&bindings::attention_fp8));
  ops.impl("linear_fp8", TORCH_BOX(&bindings::linear_fp8));
  ops.impl("linear_qkv_fp8", TORCH_BOX(&bindings::linear_qkv_fp8));
  ops.impl("linear_glu_fp8", TORCH_BOX(&bindings::linear_glu_fp8));
  ops.impl("linear_to_fp8", TORCH_BOX(&bindings::linear_to_fp8));
  ops.impl("pad_frames", TORCH_BOX(&bindings::pad_frames));
  ops.impl("norm_pad_frames", TORCH_BOX(&bindings::norm_pad_frames));
  ops.impl("depth_to_space", TORCH_BOX(&bindings::depth_to_space));
  ops.impl("transpose_filters", TORCH_BOX(&bindings::transpose_filters));
  ops.impl("group_norm", TORCH_BOX(&bindings::group_norm));

  ops.impl("geqrf", TORCH_BOX(&bindings::geqrf));
  ops.impl("qr", TORCH_BOX(&bindings::qr));

  ops.impl("begin_recording", TORCH_BOX(&bindings::begin_recording));
  ops.impl("end_recording", TORCH_BOX(&bindings::end_recording));
  ops.impl("replay_graph", TORCH_BOX(&bindings::replay_graph));
}
#endif

REGISTER_EXTENSION(TORCH_EXTENSION_NAME)
