// The backward pass of adapters that are being trained, in three launches. It is one op, as the forward is.
#include <algorithm>

#include "bindings/library.h"
#include "bindings/weights.h"
#include "gemm/backward.h"

namespace ltx::bindings {
namespace {

#if defined(CUDA_KERNEL)
using gemm::Matrix;

// Gathers launches, and keeps alive the copies made of inputs that the kernels cannot read in place.
class BackwardCall {
 public:
  const DeviceScope device;
  const Dtype dtype;

  explicit BackwardCall(const Tensor& first)
      : device("grads", first), dtype(dtype_of("grads", first)), first_(first), facts_(device.facts(0)) {
    require(dtype != Dtype::kFloat32, "grads", "must be float16 or bfloat16");
    thin_.dtype = dtype;
  }

  Matrix matrix_of(const char* name, const Tensor& tensor, int64_t rows, int64_t columns) {
    device.require_here(name, tensor);
    require_dtype_of(first_, name, tensor);
    require(rows > 0 && rows <= gemm::kMaxMK && columns > 0 && columns <= gemm::kMaxMK / 4, name,
            "must have 1 to ", gemm::kMaxMK, " rows, and 1 to ", gemm::kMaxMK / 4, " columns");
    require(columns % vector_lanes(dtype) == 0, name, "must have rows of whole 16-byte vectors");
    require(last_size(name, tensor) == columns && tensor.numel() == rows * columns, name, "must have ", rows,
            " rows of ", columns);
    if (is_dense(tensor)) return {tensor.const_data_ptr(), columns};
    return {copies_.emplace_back(contiguous_copy(name, tensor, sizes_of(tensor))).const_data_ptr(), columns};
  }

  // In the shape of the gradients, but for its width.
  Tensor allocate_rows(int64_t width) const {
    Sizes sizes = sizes_of(first_);
    sizes.back() = width;
    return allocate(first_, sizes, dtype);
  }

  // For an adapter's matrix. An fp32 one's is never rounded to 16 bits, where fp16 would lose it.
  Tensor allocate_gradient(const char* name, const Tensor& matrix, gemm::ThinGemm* of) const {
    of->is_fp32 = dtype_of(name, matrix) != dtype;
    Tensor out = allocate(first_, sizes_of(matrix), of->is_fp32 ? Dtype::kFloat32 : dtype);
    of->out = out.mutable_data_ptr();
    return out;
  }

  void add(const gemm::ThinGemm& each, bool has_transposed_wide) {
    if (thin_.count == gemm::kMaxThinGemms || has_transposed_wide != thin_.has_transposed_wides) flush();
    thin_.has_transposed_wides = has_transposed_wide;
    thin_.gemms[thin_.count++] = each;
  }

  void flush() {
    if (thin_.count > 0) run(thin_);
    thin_.count = 0;
  }

  template <class Params>
  void run(const Params& p) const {
    check("lora_linear_backward", gemm::linear(p, gemm::make_plan(p, facts_), facts_, device.stream()));
  }

  static int64_t last_size(const char* name, const Tensor& tensor) {
    require(tensor.dim() > 0, name, "must have at least one dimension");
    return tensor.size(tensor.dim() - 1);
  }

 private:
  const Tensor& first_;
  const DeviceFacts facts_;
  gemm::ThinParams thin_;
  Tensors copies_;
};

// The gradients that are `wanted`, of x, `thin`, the ups and the downs, in this order. With no x, `thin` was
// given to the forward pass, and nothing goes back through the downs.
Tensors lora_linear_backward(const Tensors& grads, const OptionalTensor& x, const Tensor& thin,
                             const Tensor& down, const Tensor& up, const Tensors& weights, const Tensors& ups,
                             const Tensors& downs, const std::vector<double>& scales,
                             const Tensors& device_scales, const Sizes& counts, const Sizes& wanted) {
  const size_t layers = weights.size(), adapters = ups.size();
  require(layers > 0 && layers <= gemm::kMaxProjections, "weights", "must be 1 to ", gemm::kMaxProjections);
  require(grads.size() == layers, "grads", "must be as many as weights");
  require(downs.size() == adapters, "downs", "must be as many as ups");
  require_shares(adapters, scales, device_scales, counts, layers);
  require(wanted.size() == 2 + 2 * adapters, "wanted", "must have one for each gradient");

  BackwardCall call(grads[0]);
  const int64_t k = call.last_size("down", down), rank = call.last_size("up", up), ranks = layers * rank;
  const int64_t m = grads[0].numel() / std::max<int64_t>(call.last_size("grads", grads[0]), 1);
  gemm::DgradParams dgrad;
  int64_t all_n = 0;
  for (size_t i = 0; i < layers; ++i) {
    const int64_t n = call.last_size("grads", grads[i]);
    dgrad.add({call.matrix_of("grads", grads[i], m, n), call.matrix_of("weights", weights[i], n, k), int(n)});
    all_n += n;
  }
  const Matrix packed_down = call.matrix_of("down", down, ranks, k);
  const Matrix thins = call.matrix_of("thin", thin, m, ranks);
  const Matrix rows = x ? call.matrix_of("x", *x, m, k) : Matrix{};
  Matrix packed_up = call.matrix_of("up", up, all_n, rank);

  const Tensor grad_thin = call.allocate_rows(ranks);
  const Matrix grad_thins{grad_thin.const_data_ptr(), ranks};
  const int element = size_of(call.dtype);
  for (size_t i = 0; i < layers; ++i) {
    const auto& [grad, weight, n] = dgrad.layers[i];
    void* out = static_cast<char*>(grad_thin.mutable_data_ptr()) + i * rank * element;
    call.add({grad, packed_up, int(m), n, 0, int(rank), out, false, ranks, 1}, false);
    packed_up.data = static_cast<const char*>(packed_up.data) + n * rank * element;
  }

  Tensors results, of_downs;
  if (wanted[0]) results.push_back(call.allocate_rows(k));
  if (wanted[1]) results.push_back(grad_thin);
  for (size_t layer = 0, next = 0; layer < layers; ++layer) {
    const auto& [grad, weight, n] = dgrad.layers[layer];
    for (int64_t column = layer * rank, left = counts[layer]; left > 0; --left, ++next) {
      const int64_t own = call.last_size("ups", ups[next]);
      require(own > 0 && column + own <= int64_t(layer + 1) * rank && sizes_of(ups[next]) == Sizes{n, own},
              "ups", "must be [N, rank], with the ranks that were packed");
      if (wanted[2 + next]) {
        gemm::ThinGemm of_up{grad, thins, n, int(m), int(column), int(own), nullptr, false, own, 1};
        of_up.scale = scales[next];
        if (!device_scales.empty()) of_up.device_scale = scale_on(call.device, device_scales[next]);
        results.push_back(call.allocate_gradient("ups", ups[next], &of_up));
        call.add(of_up, true);
      }
      if (wanted[2 + adapters + next]) {
        require(x.has_value(), "x", "must be given for the downs' gradients");
        require(sizes_of(downs[next]) == Sizes{own, k}, "downs", "must be [rank, K]");
        gemm::ThinGemm of_down{rows, grad_thins, int(k), int(m), int(column), int(own), nullptr, false, 1, k};
        of_downs.push_back(call.allocate_gradient("downs", downs[next], &of_down));
        call.add(of_down, true);
      }
      column += own;
    }
  }
  call.flush();

  if (wanted[0]) {
    dgrad.m = m;
    dgrad.dtype = call.dtype;
    dgrad.projections[0].n = k;
    dgrad.projections[0].out = results[0].mutable_data_ptr();
    if (x) dgrad.lora = {grad_thins.data, packed_down.data, int(ranks), /*rounds_first=*/true};
    call.run(dgrad);
  }
  results.insert(results.end(), of_downs.begin(), of_downs.end());
  return results;
}
#endif

const Op kOps[] = {
    LTX_CUDA_OP(lora_linear_backward,
                "(Tensor[] grads, Tensor? x, Tensor thin, Tensor down, Tensor up, Tensor[] weights, "
                "Tensor[] ups, Tensor[] downs, float[] scales, Tensor[] device_scales, int[] counts, "
                "int[] wanted) -> Tensor[]"),
};

}  // namespace
}  // namespace ltx::bindings
