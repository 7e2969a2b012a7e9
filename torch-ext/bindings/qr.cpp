// QR of matrices [..., m, n], in fp32. An arch other than zero runs the kernels of an older card.
#include <torch/csrc/stable/ops.h>

#include <algorithm>

#include "bindings/library.h"
#include "bindings/tensor.h"
#include "qr/api.h"

namespace ltx::bindings {
namespace {

#if defined(CUDA_KERNEL)
using ltx::qr::Matrices;

enum Mode { kReduced, kComplete, kOnlyR };

// The distance between matrices, if the batch's dimensions can be walked as one.
std::optional<int64_t> matrix_stride(const Sizes& sizes, const Sizes& strides) {
  int64_t stride = 0, matrices = 1;
  for (size_t dim = sizes.size() - 2; dim-- > 0; matrices *= sizes[dim]) {
    if (sizes[dim] == 1) continue;
    if (matrices == 1) stride = strides[dim];
    if (strides[dim] != stride * matrices) return std::nullopt;
  }
  return stride;
}

class Factoring {
 public:
  explicit Factoring(const Tensor& a) : device_("a", a), a_(a), batch_sizes_(sizes_of(a)) {
    dtype_of("a", a);
    require(a.dim() >= 2, "a", "must have at least two dimensions");
    const int64_t rows = a.size(a.dim() - 2), columns = a.size(a.dim() - 1);
    batch_sizes_.resize(a.dim() - 2);
    int64_t batch = 1;
    for (int64_t size : batch_sizes_) batch *= size;
    require(std::max({batch, rows, columns}) <= ltx::qr::kMaxSide, "a",
            "has too many matrices, rows or columns");
    p.batch = batch, p.a.rows = rows, p.a.columns = columns;
  }

  // A batch of these matrices, or of vectors, which `view` then describes.
  Tensor make(Matrices& view, std::optional<int> rows, int columns) const {
    Sizes sizes = batch_sizes_;
    if (rows) sizes.push_back(*rows);
    sizes.push_back(columns);
    Tensor tensor = allocate(a_, sizes, Dtype::kFloat32);
    view = {floats_of(tensor), int64_t{rows.value_or(1)} * columns, columns, rows.value_or(1), columns};
    if (tensor.numel() == 0) view = {};
    return tensor;
  }

  // Returns the packed factors.
  Tensor run(const char* op, int64_t arch) {
    Tensor packed = make(p.packed, p.a.rows, p.a.columns);
    if (p.batch == 0) return packed;
    if (a_.numel() > 0) describe_input(packed);
    const ltx::qr::Plan plan = ltx::qr::make_plan(p, device_.facts(arch));
    OptionalTensor triangles, scratch;
    if (plan.triangle_rows) triangles = make(p.triangles, plan.triangle_rows, plan.triangle_columns);
    if (plan.scratch_columns) scratch = make(p.scratch, 1, plan.scratch_columns);
    check(op, ltx::qr::factor(p, plan, device_.stream()));
    return packed;
  }

  ltx::qr::Params p;

 private:
  // What the kernels cannot read where it lies is converted into `packed`, and factored in place.
  void describe_input(Tensor& packed) {
    const Sizes sizes = sizes_of(a_), strides = broadcast_strides("a", a_, sizes);
    const std::optional<int64_t> stride = matrix_stride(sizes, strides);
    if (stride && dtype_of("a", a_) == Dtype::kFloat32 && (p.a.columns == 1 || strides.back() == 1)) {
      p.a.data = static_cast<float*>(const_cast<void*>(a_.const_data_ptr()));
      p.a.matrix_stride = *stride, p.a.row_stride = strides[sizes.size() - 2];
    } else {
      torch::stable::copy_(packed, a_);
      p.a = p.packed;
    }
  }

  const DeviceScope device_;
  const Tensor& a_;
  Sizes batch_sizes_;
};

// Returns the packed factors, and tau.
TensorPair geqrf(const Tensor& a, int64_t arch) {
  Factoring factoring(a);
  Tensor tau = factoring.make(factoring.p.tau, std::nullopt, factoring.p.reflectors());
  return {factoring.run("geqrf", arch), tau};
}

// Returns Q and R. With kOnlyR, Q has shape [0].
TensorPair qr(const Tensor& a, int64_t mode, int64_t arch) {
  require(mode >= kReduced && mode <= kOnlyR, "mode", "is unknown");
  Factoring factoring(a);
  ltx::qr::Params& p = factoring.p;
  const int inner = mode == kComplete ? p.a.rows : p.reflectors();
  Tensor q = mode == kOnlyR ? allocate(a, {0}, Dtype::kFloat32) : factoring.make(p.q, p.a.rows, inner);
  Tensor r = factoring.make(p.r, inner, p.a.columns);
  factoring.run("qr", arch);
  return {q, r};
}
#endif

const Op kOps[] = {
    LTX_CUDA_OP(geqrf, "(Tensor a, int arch) -> (Tensor, Tensor)"),
    LTX_CUDA_OP(qr, "(Tensor a, int mode, int arch) -> (Tensor, Tensor)"),
};

}  // namespace
}  // namespace ltx::bindings
