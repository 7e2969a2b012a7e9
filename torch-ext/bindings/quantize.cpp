// The ops that write rows in FP8.
#include "bindings/quantize.h"
#include "bindings/library.h"
#include "bindings/norm_inputs.h"
#include "rowwise/plan.h"

namespace ltx::bindings {
namespace {

#if defined(CUDA_KERNEL)
Sizes quantizable_sizes(const Tensor& x) {
  const Sizes sizes = sizes_of(x);
  require(dtype_of("x", x) != Dtype::kFloat32, "x", "must be float16 or bfloat16");
  require(!sizes.empty() && sizes.back() > 0 && sizes.back() % 16 == 0 &&
              sizes.back() <= rowwise::kMaxQuantizedWidth,
          "x", "must end in a multiple of 16, up to ", rowwise::kMaxQuantizedWidth);
  return sizes;
}

QuantizedRows allocate_rows(const Tensor& x, const Sizes& sizes, rowwise::QuantizedRows* to) {
  const Sizes rows(sizes.begin(), sizes.end() - 1);
  Tensor values = allocate_fp8(x, sizes);
  Tensor scales = allocate(x, rows, Dtype::kFloat32), norms = allocate(x, rows, Dtype::kFloat32);
  *to = {values.mutable_data_ptr(), floats_of(scales), floats_of(norms)};
  return {values, scales, norms};
}

QuantizedRows run_norm(const char* op, const Tensor& x, const NormInputs& in, double eps,
                       void* sum = nullptr) {
  const DeviceScope device("x", x);
  const Sizes sizes = quantizable_sizes(x);
  if (x.numel() == 0) return quantize(x);

  rowwise::QuantizedNormParams p;
  const RowLayout layout = in.describe_with(device, x, p);
  p.sum = sum;
  p.eps = static_cast<float>(eps);
  if (!rowwise::can_quantize_in_norm(p)) {
    Tensor normalized = allocate(x, sizes);
    p.out = normalized.mutable_data_ptr();
    check(op, rowwise::norm(p, device.stream()));
    return quantize(normalized);
  }
  QuantizedRows out = allocate_rows(x, sizes, &p.quantized);
  check(op, rowwise::quantized_norm ? rowwise::quantized_norm(p, device.stream()) : Status{kMissingArch});
  return out;
}

// As `quantize` of the matrices, one below the other.
QuantizedRows quantize_stack(const std::vector<Tensor>& matrices) {
  require(!matrices.empty() && matrices.size() <= rowwise::kMaxStackedMatrices, "matrices", "must be 1 to ",
          rowwise::kMaxStackedMatrices);
  const Tensor& first = matrices.front();
  const DeviceScope device("matrices", first);
  rowwise::QuantizeStackParams p;
  p.width = quantizable_sizes(first).back();
  p.dtype = dtype_of("matrices", first);
  int64_t rows = 0;
  for (const Tensor& matrix : matrices) {
    device.require_here("matrices", matrix);
    require(matrix.dim() == 2 && matrix.size(1) == p.width && dtype_of("matrices", matrix) == p.dtype,
            "matrices", "must have one width and dtype");
    require(
        matrix.is_contiguous() && reinterpret_cast<uintptr_t>(matrix.const_data_ptr()) % kVectorBytes == 0,
        "matrices", "must be contiguous and aligned to 16 bytes");
    p.matrices[p.count] = matrix.const_data_ptr();
    p.first_rows[++p.count] = rows += matrix.size(0);
  }
  require(rows > 0 && rows <= INT32_MAX, "matrices", "must have 1 to 2^31 rows in all");
  QuantizedRows out = allocate_rows(first, {rows, p.width}, &p.out);
  check("quantize_stack",
        rowwise::quantize_stack ? rowwise::quantize_stack(p, device.stream()) : Status{kMissingArch});
  return out;
}

QuantizedRows rmsnorm_fp8(const Tensor& x, const OptionalTensor& weight, double eps) {
  NormInputs in;
  in.weight = weight;
  return run_norm("rmsnorm_fp8", x, in, eps);
}

// The sum comes last.
std::tuple<Tensor, Tensor, Tensor, Tensor> add_rmsnorm_fp8(const Tensor& x, const Tensor& residual,
                                                           const OptionalTensor& weight, double eps) {
  require(residual.scalar_type() == x.scalar_type(), "residual", "must have the dtype of x");
  NormInputs in;
  in.residual = residual;
  in.weight = weight;
  Tensor sum = allocate(x, sizes_of(x));
  return std::tuple_cat(run_norm("add_rmsnorm_fp8", x, in, eps, sum.mutable_data_ptr()), std::tuple(sum));
}

QuantizedRows adaln_fp8(const Tensor& x, const Tensor& scale, const Tensor& scale_table, const Tensor& shift,
                        const Tensor& shift_table, const OptionalTensor& weight, double eps) {
  NormInputs in;
  in.weight = weight;
  in.scale = scale, in.scale_table = scale_table;
  in.shift = shift, in.shift_table = shift_table;
  return run_norm("adaln_fp8", x, in, eps);
}
#endif

const Op kOps[] = {
    LTX_CUDA_OP(quantize, "(Tensor x) -> (Tensor, Tensor, Tensor)"),
    LTX_CUDA_OP(quantize_stack, "(Tensor[] matrices) -> (Tensor, Tensor, Tensor)"),
    LTX_CUDA_OP(rmsnorm_fp8, "(Tensor x, Tensor? weight, float eps) -> (Tensor, Tensor, Tensor)"),
    LTX_CUDA_OP(add_rmsnorm_fp8,
                "(Tensor x, Tensor residual, Tensor? weight, float eps) -> (Tensor, Tensor, Tensor, Tensor)"),
    LTX_CUDA_OP(adaln_fp8,
                "(Tensor x, Tensor scale, Tensor scale_table, Tensor shift, Tensor shift_table, "
                "Tensor? weight, float eps) -> (Tensor, Tensor, Tensor)"),
};

}  // namespace

#if defined(CUDA_KERNEL)
QuantizedRows quantize(const Tensor& x) {
  const DeviceScope device("x", x);
  const Sizes sizes = quantizable_sizes(x);
  rowwise::QuantizeParams p;
  QuantizedRows out = allocate_rows(x, sizes, &p.out);
  if (x.numel() == 0) return out;

  const auto lay_out = [&](const Tensor& rows) {
    p.x = {};
    RowLayout layout(device, sizes, RowLayout::Width::kLastDimension, {{"x", rows, &p.x}});
    p.shape = layout.shape();
    return layout;
  };
  RowLayout layout = lay_out(x);
  OptionalTensor copy;
  if (rowwise::plan_quantize(p).path != rowwise::Path::kResident) {
    copy = contiguous_copy("x", x, sizes);
    layout = lay_out(*copy);
  }
  check("quantize", rowwise::quantize ? rowwise::quantize(p, device.stream()) : Status{kMissingArch});
  return out;
}
#endif

}  // namespace ltx::bindings
