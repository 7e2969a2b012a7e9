#include "bindings/gemm_call.h"

#include <algorithm>
#include <utility>

#include "bindings/row_layout.h"

namespace ltx::bindings {
namespace {

bool is_aligned(const void* data, int64_t row_bytes) {
  return (reinterpret_cast<uintptr_t>(data) | row_bytes) % kVectorBytes == 0;
}

}  // namespace

GemmCall::GemmCall(const Tensor& x, int64_t activation, std::optional<EightBit> format, Dtype dtype)
    : device_("x", x), x_(x), sizes_(sizes_of(x)), format_(format) {
  require(!sizes_.empty(), "x", "must have at least one dimension");
  require(activation >= 0 && activation <= static_cast<int>(gemm::Activation::kSilu), "activation",
          "is unknown");
  int64_t m = 1;
  for (size_t dim = 0; dim + 1 < sizes_.size(); ++dim) m *= sizes_[dim];
  require(m <= gemm::kMaxMK && sizes_.back() <= gemm::kMaxMK, "x", "must have at most ", gemm::kMaxMK,
          " rows and columns");
  if (format) {
    require(sizes_.back() > 0 && sizes_.back() % width_multiple(*format) == 0, "x",
            "must end in a multiple of ", width_multiple(*format));
  }
  p_.m = m;
  p_.k = sizes_.back() >> is_scaled_;
  p_.dtype = is_scaled_ ? dtype : dtype_of("x", x);
  p_.activation = static_cast<gemm::Activation>(activation);
  p_.count = 0;
  p_.x = operand_of("x", x);
}

Tensor GemmCall::project(const Layer& layer) {
  gemm::Projection& projection = add(layer);
  Tensor out = allocate(x_, sizes_, p_.dtype);
  projection.out = out.mutable_data_ptr();
  return out;
}

void GemmCall::multiply_by(const Layer& layer) {
  add(layer, p_.projections[0].n);
  p_.glu = true;
}

void GemmCall::gate_and_add(const OptionalTensor& gate, const OptionalTensor& table,
                            const OptionalTensor& residual) {
  if (!has_work()) return;
  if (residual) p_.residual = matrix_of("residual", *residual, sizes_);
  if (!gate) return;
  if (table) p_.gate_table = matrix_of("gate_table", *table, {sizes_.back()});

  // The innermost dimensions of M that the gate broadcasts over share its rows.
  Sizes rows = sizes_;
  int64_t sharing = 1;
  for (int64_t back = 2; back <= static_cast<int64_t>(rows.size()); ++back) {
    if (back <= gate->dim() && gate->size(gate->dim() - back) != 1) break;
    sharing *= std::exchange(rows[rows.size() - back], 1);
  }
  const bool shares = sharing >= std::min(gemm::kMinRowsPerGate, p_.m);
  p_.gate = matrix_of("gate", *gate, shares ? rows : sizes_);
  p_.rows_per_gate = shares ? sharing : 1;
}

void GemmCall::add_lora(const OptionalTensor& x, const OptionalTensor& weight, bool rounds_first) {
  require(x.has_value() == weight.has_value(), "lora_x", "and lora_weight must come together");
  if (!x || !has_work()) return;
  int64_t n = 0;
  for (int i = 0; i < p_.count; ++i) n += p_.projections[i].n;
  require(weight->dim() == 2 && weight->size(0) == n && weight->size(1) % 8 == 0, "lora_weight",
          "must be [N, rank], with a multiple of 8 for the rank");
  Sizes sizes = sizes_;
  sizes.back() = p_.count * weight->size(1);
  require(sizes_of(*x) == sizes && sizes.back() <= gemm::kMaxMK, "lora_x",
          "must have the rank's columns for each layer, in each of x's rows");
  const auto data_of = [&](const char* name, const Tensor& tensor) {
    require_like_output(name, tensor);
    return is_dense(tensor) ? tensor.const_data_ptr() : copy_of(name, tensor, sizes_of(tensor));
  };
  p_.lora = {data_of("lora_x", *x), data_of("lora_weight", *weight), static_cast<int>(weight->size(1)),
             rounds_first};
}

void GemmCall::run(int64_t arch, bool has_settled_weights) {
  if (!has_work()) return;
  const DeviceFacts facts = device_.facts(arch);
  p_.has_settled_weights = has_settled_weights && copies_.empty();
  check("linear", gemm::linear(p_, gemm::make_plan(p_, facts), facts, device_.stream()));
}

gemm::Projection& GemmCall::add(const Layer& layer, std::optional<int64_t> n) {
  const auto& [weight_name, weight, bias_name, bias, scales] = layer;
  require(weight.dim() == 2 && weight.size(1) == p_.k << is_scaled_ && weight.size(0) <= gemm::kMaxMK / 4,
          weight_name, "must be [N, K], with x's K");
  if (n) require(weight.size(0) == *n, weight_name, "must have ", *n, " rows");
  gemm::Projection& projection = p_.projections[p_.count++];
  sizes_.back() = projection.n = weight.size(0);
  projection.weight = weight_of(layer);
  if (!bias) return projection;
  if (format_ == EightBit::kE4M3 && is_e4m3(*bias)) {
    device_.require_here(bias_name, *bias);
  } else {
    require_like_output(bias_name, *bias);
  }
  require(bias->dim() == 1 && bias->size(0) == projection.n, bias_name, "must be [N]");
  projection.bias =
      bias->is_contiguous() ? bias->const_data_ptr() : copy_of(bias_name, *bias, sizes_of(*bias));
  return projection;
}

bool GemmCall::has_work() const {
  int64_t n = 0;
  for (int i = 0; i < p_.count; ++i) n += p_.projections[i].n;
  if (p_.m == 0 || n == 0) return false;
  require(p_.m * n <= gemm::kMaxMK << 10, "x", "gives an output of more than ", gemm::kMaxMK << 10,
          " elements");
  for (int i = 0; i < p_.count; ++i)
    require(p_.projections[i].n > 0, "weight", "must have rows if the others do");
  return true;
}

void GemmCall::require_like_output(const char* name, const Tensor& tensor) const {
  device_.require_here(name, tensor);
  require(dtype_of(name, tensor) == p_.dtype, name,
          is_scaled_ ? "must have the dtype of the output" : "must have the dtype of x");
}

gemm::Matrix GemmCall::matrix_of(const char* name, const Tensor& tensor, const Sizes& sizes) {
  require_like_output(name, tensor);
  if (std::count(sizes.begin(), sizes.end(), 0) > 0) return {};
  rowwise::Operand rows;
  const RowLayout layout(device_, sizes, RowLayout::Width::kLastDimension, {{name, tensor, &rows}});
  const int64_t row_bytes = rows.row_strides[rowwise::kRowDims - 1], count = layout.shape().rows();
  const int64_t width = sizes.back();
  const bool is_matrix = rows.data == tensor.const_data_ptr() &&
                         layout.shape().sizes[rowwise::kRowDims - 1] == count &&
                         (rows.column_stride == size_of(p_.dtype) || width == 1);
  const bool fits_tensor_map = is_aligned(rows.data, row_bytes) && (row_bytes > 0 || count == 1);
  const bool copy_would_fit = width % vector_lanes(p_.dtype) == 0;
  if (is_matrix && (fits_tensor_map || !copy_would_fit)) return {rows.data, row_bytes / size_of(p_.dtype)};
  return {copy_of(name, tensor, sizes), width};
}

gemm::Matrix GemmCall::operand_of(const char* name, const Tensor& tensor) {
  if (is_scaled_) return eight_bit_operand_of(name, tensor, *format_);
  if (!is_dense(tensor)) return matrix_of(name, tensor, sizes_of(tensor));
  require_like_output(name, tensor);
  return {tensor.const_data_ptr(), p_.k};
}

// Of the latest projection.
gemm::Matrix GemmCall::weight_of(const Layer& layer) {
  const bool has_scales = layer.scales && *layer.scales;
  require(p_.count == 1 || has_scales == p_.has_8_bit_weights(), layer.weight_name,
          "must have scales if the others do");
  if (!has_scales) return operand_of(layer.weight_name, layer.weight);
  require(p_.k % 16 == 0, "x", "must end in a multiple of 16, for weights in 8 bits");
  if (p_.count == 1 && is_e4m3(layer.weight)) p_.weight_format = EightBit::kE4M3;
  p_.weight_scales[p_.count - 1] = row_scales_of(device_, "scales", **layer.scales, layer.weight.size(0));
  return eight_bit_operand_of(layer.weight_name, layer.weight, p_.weight_format);
}

// None needs a copy: it comes from our own ops, or has been looked at before.
gemm::Matrix GemmCall::eight_bit_operand_of(const char* name, const Tensor& tensor, EightBit format) const {
  device_.require_here(name, tensor);
  require(tensor.scalar_type() == scalar_type_of(format), name, "must have the op's 8-bit format");
  require(is_dense(tensor), name, "must be contiguous and aligned to 16 bytes");
  return {tensor.const_data_ptr(), tensor.size(tensor.dim() - 1) / 2};
}

const void* GemmCall::copy_of(const char* name, const Tensor& tensor, const Sizes& sizes) {
  return copies_.emplace_back(contiguous_copy(name, tensor, sizes)).const_data_ptr();
}

}  // namespace ltx::bindings
