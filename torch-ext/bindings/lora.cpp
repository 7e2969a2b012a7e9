// The forward pass of adapters that are being trained. It waits for Python, so its three launches are one op.
#include "bindings/gemm_call.h"
#include "bindings/library.h"
#include "bindings/weights.h"

namespace ltx::bindings {
namespace {

#if defined(CUDA_KERNEL)
Tensor project_down(const Tensor& x, const Tensor& down) {
  GemmCall call(x, 0);
  Tensor thin = call.project({"downs", down, "", std::nullopt});
  call.run(0);
  return thin;
}

// Returns the two packed matrices, each layer's output, and x's down-projections unless they are given.
Tensors lora_linear(const Tensor& x, const OptionalTensor& given, const Tensors& weights,
                    const Tensors& biases, const Tensors& downs, const Tensors& ups,
                    const std::vector<double>& scales, const Tensors& device_scales, const Sizes& counts) {
  require(!weights.empty() && weights.size() <= gemm::kMaxProjections, "weights", "must be 1 to ",
          gemm::kMaxProjections);
  require(biases.empty() || biases.size() == weights.size(), "biases", "must be none, or as many as weights");
  GemmCall call(x, 0);
  Tensors outputs;
  Sizes widths;
  for (size_t i = 0; i < weights.size(); ++i) {
    outputs.push_back(
        call.project({"weights", weights[i], "biases", biases.empty() ? OptionalTensor{} : biases[i]}));
    widths.push_back(weights[i].size(0));
  }
  const auto [down, up] = pack_lora(downs, ups, scales, device_scales, counts, widths, x.scalar_type());
  const Tensor thin = given ? *given : project_down(x, down);
  call.add_lora(thin, up, /*rounds_first=*/true);
  call.run(0);
  outputs.insert(outputs.begin(), {down, up});
  if (!given) outputs.push_back(thin);
  return outputs;
}
#endif

const Op kOps[] = {
    LTX_CUDA_OP(lora_linear,
                "(Tensor x, Tensor? given, Tensor[] weights, Tensor[] biases, Tensor[] downs, Tensor[] ups, "
                "float[] scales, Tensor[] device_scales, int[] counts) -> Tensor[]"),
};

}  // namespace
}  // namespace ltx::bindings
