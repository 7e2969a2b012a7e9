#pragma once

#include <tuple>

#include "bindings/row_layout.h"
#include "gemm/api.h"

namespace ltx::bindings {

// A matrix of e4m3 values has a scale for each row.
struct Factor {
  const Tensor& values;
  const Tensor* scales = nullptr;
};

// Gathers a launch, and keeps alive the copies made of inputs that the kernels cannot read in place.
class Product {
 public:
  Product(const Tensor& x, int64_t activation) : Product({x}, activation, dtype_of("x", x)) {}

  Product(const Factor& x, int64_t activation, Dtype dtype)
      : device_("x", x.values),
        x_(x.values),
        is_fp8_(x.scales),
        depth_(x_.dim() > 0 ? x_.size(x_.dim() - 1) : 0),
        sizes_(sizes_of(x_)) {
    require(!sizes_.empty(), "x", "must have at least one dimension");
    require(activation >= 0 && activation <= static_cast<int>(gemm::Activation::kSilu), "activation",
            "is unknown");
    int64_t tokens = 1;
    for (size_t dim = 0; dim + 1 < sizes_.size(); ++dim) tokens *= sizes_[dim];
    require(tokens <= kMaxCount && sizes_.back() <= kMaxCount, "x",
            "must have at most 2^30 rows and columns");
    p_.tokens = tokens;
    p_.depth = is_fp8_ ? depth_ / 2 : depth_;
    p_.dtype = dtype;
    p_.activation = static_cast<gemm::Activation>(activation);
    p_.count = 0;
    p_.x = is_fp8_ ? fp8_matrix_of("x", x_) : matrix_of("x", x_);
    if (is_fp8_) p_.x_scales = floats_of("x_scales", *x.scales, tokens);
  }

  // Returns the projection's output.
  Tensor project(const Factor& weight, const OptionalTensor& bias) {
    add(weight, bias);
    sizes_.back() = weight.values.size(0);
    Tensor out = allocate(x_, sizes_, p_.dtype);
    p_.projections[p_.count - 1].out = out.mutable_data_ptr();
    return out;
  }

  // Returns the output's e4m3 values and their scales.
  std::tuple<Tensor, Tensor> project_to_fp8(const Factor& weight, const OptionalTensor& bias,
                                            const Tensor& x_norms, const Tensor& reach) {
    add(weight, bias);
    sizes_.back() = weight.values.size(0);
    require(sizes_.back() > 0 && sizes_.back() % 16 == 0, "weight", "must have a multiple of 16 rows");
    Tensor out = allocate_fp8(x_, sizes_);
    Tensor scales = allocate(x_, Sizes(sizes_.begin(), sizes_.end() - 1), Dtype::kFloat32);
    p_.projections[0].out = out.mutable_data_ptr();
    p_.out_scales = static_cast<float*>(scales.mutable_data_ptr());
    p_.x_norms = floats_of("x_norms", x_norms, p_.tokens);
    p_.reach = floats_of("reach", reach, 2);
    return {out, scales};
  }

  void multiply_by(const Factor& weight, const OptionalTensor& bias) {
    add(weight, bias);
    require(weight.values.size(0) == p_.projections[0].features, "up_weight",
            "must have the shape of gate_weight");
    p_.paired = true;
  }

  void run(int64_t arch, const OptionalTensor& gate = {}, const OptionalTensor& gate_table = {},
           const OptionalTensor& residual = {}) {
    int64_t features = 0;
    for (int i = 0; i < p_.count; ++i) features += p_.projections[i].features;
    if (p_.tokens == 0 || features == 0) return;
    require(p_.tokens * features <= kMaxCount << 10, "x", "gives an output of more than 2^40 elements");
    for (int i = 0; i < p_.count; ++i)
      require(p_.projections[i].features > 0, "weight", "must have rows if the others do");

    const RowLayout layout(device_, sizes_, RowLayout::Width::kLastDimension,
                           {{"gate", gate, &p_.gate}, {"residual", residual, &p_.residual}});
    describe(device_, {sizes_.back()}, {"gate_table", gate_table, &p_.gate_table});
    p_.rows = layout.shape();
    require(!p_.gate || p_.gate.dtype == p_.dtype, "gate", "must have the dtype of x");
    require(!p_.gate_table || p_.gate_table.dtype == p_.dtype, "gate_table", "must have the dtype of x");
    require(!p_.residual || p_.residual.dtype == p_.dtype, "residual", "must have the dtype of x");

    const DeviceFacts facts = device_.facts(arch);
    const gemm::Plan plan = gemm::make_plan(p_, facts);
    if (!is_fp8_) return check("linear", gemm::linear(p_, plan, facts, device_.stream()));
    check("linear_fp8",
          gemm::linear_fp8 ? gemm::linear_fp8(p_, plan, facts, device_.stream()) : Status{kMissingArch});
  }

 private:
  static constexpr int64_t kMaxCount = 1 << 30;  // leaves the kernels' 32-bit sums room

  void require_like_x(const char* name, const Tensor& tensor) const {
    device_.require_here(name, tensor);
    require(dtype_of(name, tensor) == p_.dtype, name, "must have the dtype of x");
  }

  const void* copy_of(const char* name, const Tensor& tensor) {
    return copies_.emplace_back(contiguous_copy(name, tensor, sizes_of(tensor))).const_data_ptr();
  }

  gemm::Matrix matrix_of(const char* name, const Tensor& tensor) {
    if (tensor.numel() == 0) return {};
    rowwise::Operand rows;
    const RowLayout layout(device_, sizes_of(tensor), RowLayout::Width::kLastDimension,
                           {{name, tensor, &rows}});
    const int64_t row_bytes = rows.row_strides[rowwise::kRowDims - 1], count = layout.shape().rows();
    const bool is_matrix = rows.data == tensor.const_data_ptr() &&
                           layout.shape().sizes[rowwise::kRowDims - 1] == count &&
                           (rows.column_stride == size_of(p_.dtype) || p_.depth == 1);
    const bool is_aligned = (reinterpret_cast<uintptr_t>(rows.data) | row_bytes) % kVectorBytes == 0 &&
                            (row_bytes > 0 || count == 1);
    const bool copy_would_align = p_.depth % vector_lanes(p_.dtype) == 0;
    if (is_matrix && (is_aligned || !copy_would_align)) return {rows.data, row_bytes / size_of(p_.dtype)};
    return {copy_of(name, tensor), p_.depth};
  }

  // The FP8 operands come from our own ops, so none needs a copy.
  gemm::Matrix fp8_matrix_of(const char* name, const Tensor& tensor) const {
    device_.require_here(name, tensor);
    require(tensor.scalar_type() == torch::headeronly::ScalarType::Float8_e4m3fn, name,
            "must be float8_e4m3fn");
    require(depth_ > 0 && depth_ % 16 == 0, name, "must end in a multiple of 16");
    require(
        tensor.is_contiguous() && reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % kVectorBytes == 0,
        name, "must be contiguous and aligned to 16 bytes");
    return {tensor.const_data_ptr(), p_.depth};
  }

  const float* floats_of(const char* name, const Tensor& tensor, int64_t count) const {
    device_.require_here(name, tensor);
    if (dtype_of(name, tensor) != Dtype::kFloat32 || !tensor.is_contiguous() || tensor.numel() != count) {
      fail(name, "must be " + std::to_string(count) + " contiguous float32 values");
    }
    return static_cast<const float*>(tensor.const_data_ptr());
  }

  void add(const Factor& factor, const OptionalTensor& bias) {
    const Tensor& weight = factor.values;
    if (!is_fp8_) require_like_x("weight", weight);
    require(weight.dim() == 2 && weight.size(1) == depth_ && weight.size(0) <= kMaxCount / 4, "weight",
            "must be [N, K], with x's K");
    if (is_fp8_) p_.weight_scales[p_.count] = floats_of("weight_scales", *factor.scales, weight.size(0));
    gemm::Projection& projection = p_.projections[p_.count++];
    projection.features = weight.size(0);
    projection.weight = is_fp8_ ? fp8_matrix_of("weight", weight) : matrix_of("weight", weight);
    if (!bias) return;
    require_like_x("bias", *bias);
    require(bias->dim() == 1 && bias->size(0) == projection.features, "bias", "must be [N]");
    projection.bias = bias->is_contiguous() ? bias->const_data_ptr() : copy_of("bias", *bias);
  }

  const DeviceScope device_;
  const Tensor& x_;
  const bool is_fp8_;
  const int64_t depth_;
  Sizes sizes_;  // of x, then of the latest output
  gemm::Fp8Params p_;
  std::vector<Tensor> copies_;
};

}  // namespace ltx::bindings
