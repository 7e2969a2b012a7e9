#include "bindings/gemm.h"

#include "bindings/row_layout.h"
#include "gemm/api.h"

namespace ltx::bindings {
namespace {

constexpr int64_t kMaxCount = 1 << 30;  // leaves the kernels' 32-bit sums room

// Gathers a launch, and keeps alive the copies made of inputs that the kernels cannot read in place.
class Product {
 public:
  Product(const Tensor& x, int64_t activation) : device_("x", x), x_(x), sizes_(sizes_of(x)) {
    require(!sizes_.empty(), "x", "must have at least one dimension");
    require(activation >= 0 && activation <= static_cast<int>(gemm::Activation::kSilu), "activation",
            "is unknown");
    int64_t tokens = 1;
    for (size_t dim = 0; dim + 1 < sizes_.size(); ++dim) tokens *= sizes_[dim];
    require(tokens <= kMaxCount && sizes_.back() <= kMaxCount, "x",
            "must have at most 2^30 rows and columns");
    p_.tokens = tokens;
    p_.depth = sizes_.back();
    p_.dtype = dtype_of("x", x);
    p_.activation = static_cast<gemm::Activation>(activation);
    p_.count = 0;
    p_.x = matrix_of("x", x);
  }

  // Returns the projection's output.
  Tensor project(const Tensor& weight, const OptionalTensor& bias) {
    add(weight, bias);
    sizes_.back() = weight.size(0);
    Tensor out = allocate(x_, sizes_);
    p_.projections[p_.count - 1].out = out.mutable_data_ptr();
    return out;
  }

  void multiply_by(const Tensor& weight, const OptionalTensor& bias) {
    add(weight, bias);
    require(weight.size(0) == p_.projections[0].features, "up_weight", "must have the shape of gate_weight");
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
    check("linear", gemm::linear(p_, gemm::make_plan(p_, facts), facts, device_.stream()));
  }

 private:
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

  void add(const Tensor& weight, const OptionalTensor& bias) {
    require_like_x("weight", weight);
    require(weight.dim() == 2 && weight.size(1) == p_.depth && weight.size(0) <= kMaxCount / 4, "weight",
            "must be [N, K], with x's K");
    gemm::Projection& projection = p_.projections[p_.count++];
    projection.features = weight.size(0);
    projection.weight = matrix_of("weight", weight);
    if (!bias) return;
    require_like_x("bias", *bias);
    require(bias->dim() == 1 && bias->size(0) == projection.features, "bias", "must be [N]");
    projection.bias = bias->is_contiguous() ? bias->const_data_ptr() : copy_of("bias", *bias);
  }

  const DeviceScope device_;
  const Tensor& x_;
  Sizes sizes_;  // of x, then of the latest output
  gemm::Params p_;
  std::vector<Tensor> copies_;
};

}  // namespace

Tensor linear(const Tensor& x, const Tensor& weight, const OptionalTensor& bias, int64_t activation,
              const OptionalTensor& gate, const OptionalTensor& gate_table, const OptionalTensor& residual,
              int64_t arch) {
  Product product(x, activation);
  Tensor out = product.project(weight, bias);
  product.run(arch, gate, gate_table, residual);
  return out;
}

std::tuple<Tensor, Tensor, Tensor> linear_qkv(const Tensor& x, const Tensor& q_weight,
                                              const OptionalTensor& q_bias, const Tensor& k_weight,
                                              const OptionalTensor& k_bias, const Tensor& v_weight,
                                              const OptionalTensor& v_bias, int64_t arch) {
  Product product(x, 0);
  Tensor q = product.project(q_weight, q_bias);
  Tensor k = product.project(k_weight, k_bias);
  Tensor v = product.project(v_weight, v_bias);
  product.run(arch);
  return {q, k, v};
}

Tensor linear_glu(const Tensor& x, const Tensor& gate_weight, const OptionalTensor& gate_bias,
                  const Tensor& up_weight, const OptionalTensor& up_bias, int64_t activation, int64_t arch) {
  Product product(x, activation);
  Tensor out = product.project(gate_weight, gate_bias);
  product.multiply_by(up_weight, up_bias);
  product.run(arch);
  return out;
}

}  // namespace ltx::bindings
