// The ops that write rows in 8 bits.
#include "bindings/quantize.h"
#include "bindings/library.h"
#include "bindings/norm_inputs.h"
#include "rowwise/plan.h"

namespace ltx::bindings {
namespace {

#if defined(CUDA_KERNEL)
Sizes quantizable_sizes(EightBit format, const Tensor& x) {
  const Sizes sizes = sizes_of(x);
  require(dtype_of("x", x) != Dtype::kFloat32, "x", "must be float16 or bfloat16");
  require(!sizes.empty() && sizes.back() > 0 && sizes.back() % width_multiple(format) == 0 &&
              sizes.back() <= rowwise::kMaxQuantizedWidth,
          "x", "must end in a multiple of ", width_multiple(format), ", up to ", rowwise::kMaxQuantizedWidth);
  return sizes;
}

rowwise::Quantizers quantizers_of(EightBit format) {
  if (format == EightBit::kInt8) return rowwise::int8_quantizers();
  if (!rowwise::fp8_quantizers) check("quantize", {kMissingArch});
  return rowwise::fp8_quantizers();
}

QuantizedRows allocate_rows(EightBit format, const Tensor& x, const Sizes& sizes,
                            rowwise::QuantizedRows* to) {
  const Sizes rows(sizes.begin(), sizes.end() - 1);
  Tensor values = allocate(x, sizes, format), scales = allocate(x, rows, Dtype::kFloat32);
  Tensor norms = allocate(x, format == EightBit::kE4M3 ? rows : Sizes{0}, Dtype::kFloat32);
  *to = {format, values.mutable_data_ptr(), floats_of(scales), floats_of(norms)};
  return {values, scales, norms};
}

QuantizedRows run_norm(EightBit format, const char* op, const Tensor& x, const NormInputs& in, double eps,
                       bool centered = false, void* sum = nullptr) {
  const DeviceScope device("x", x);
  const Sizes sizes = quantizable_sizes(format, x);
  if (x.numel() == 0) return quantize_to(format, x);

  rowwise::QuantizedNormParams p;
  const RowLayout layout = in.describe_with(device, x, p);
  p.sum = sum;
  p.eps = static_cast<float>(eps);
  p.centered = centered;
  p.quantized.format = format;
  if (!rowwise::can_quantize_in_norm(p)) {
    Tensor normalized = allocate(x, sizes);
    p.out = normalized.mutable_data_ptr();
    check(op, rowwise::norm(p, device.stream()));
    return quantize_to(format, normalized);
  }
  QuantizedRows out = allocate_rows(format, x, sizes, &p.quantized);
  check(op, quantizers_of(format).norm(p, device.stream()));
  return out;
}

template <EightBit kFormat>
QuantizedRows quantize(const Tensor& x) {
  return quantize_to(kFormat, x);
}

// As `quantize` of the matrices, one below the other.
template <EightBit kFormat>
QuantizedRows quantize_stack(const std::vector<Tensor>& matrices) {
  require(!matrices.empty() && matrices.size() <= rowwise::kMaxStackedMatrices, "matrices", "must be 1 to ",
          rowwise::kMaxStackedMatrices);
  const Tensor& first = matrices.front();
  const DeviceScope device("matrices", first);
  rowwise::QuantizeStackParams p;
  p.width = quantizable_sizes(kFormat, first).back();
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
  QuantizedRows out = allocate_rows(kFormat, first, {rows, p.width}, &p.out);
  check("quantize_stack", quantizers_of(kFormat).stack(p, device.stream()));
  return out;
}

template <EightBit kFormat>
QuantizedRows rmsnorm(const Tensor& x, const OptionalTensor& weight, double eps) {
  NormInputs in;
  in.weight = weight;
  return run_norm(kFormat, "rmsnorm", x, in, eps);
}

// The sum comes last.
template <EightBit kFormat>
std::tuple<Tensor, Tensor, Tensor, Tensor> add_rmsnorm(const Tensor& x, const Tensor& residual,
                                                       const OptionalTensor& weight, double eps) {
  require(residual.scalar_type() == x.scalar_type(), "residual", "must have the dtype of x");
  NormInputs in;
  in.residual = residual;
  in.weight = weight;
  Tensor sum = allocate(x, sizes_of(x));
  return std::tuple_cat(run_norm(kFormat, "add_rmsnorm", x, in, eps, false, sum.mutable_data_ptr()),
                        std::tuple(sum));
}

template <EightBit kFormat>
QuantizedRows adaln(const Tensor& x, const Tensor& scale, const OptionalTensor& scale_table,
                    const Tensor& shift, const OptionalTensor& shift_table, const OptionalTensor& weight,
                    double eps, bool centered) {
  NormInputs in;
  in.weight = weight;
  in.scale = scale, in.scale_table = scale_table;
  in.shift = shift, in.shift_table = shift_table;
  return run_norm(kFormat, "adaln", x, in, eps, centered);
}
#endif

const Op kOps[] = {
    LTX_EIGHT_BIT_OPS(quantize, "(Tensor x) -> (Tensor, Tensor, Tensor)"),
    LTX_EIGHT_BIT_OPS(quantize_stack, "(Tensor[] matrices) -> (Tensor, Tensor, Tensor)"),
    LTX_EIGHT_BIT_OPS(rmsnorm, "(Tensor x, Tensor? weight, float eps) -> (Tensor, Tensor, Tensor)"),
    LTX_EIGHT_BIT_OPS(
        add_rmsnorm,
        "(Tensor x, Tensor residual, Tensor? weight, float eps) -> (Tensor, Tensor, Tensor, Tensor)"),
    LTX_EIGHT_BIT_OPS(adaln,
                      "(Tensor x, Tensor scale, Tensor? scale_table, Tensor shift, Tensor? shift_table, "
                      "Tensor? weight, float eps, bool centered) -> (Tensor, Tensor, Tensor)"),
};

}  // namespace

#if defined(CUDA_KERNEL)
QuantizedRows quantize_to(EightBit format, const Tensor& x) {
  const DeviceScope device("x", x);
  const Sizes sizes = quantizable_sizes(format, x);
  rowwise::QuantizeParams p;
  QuantizedRows out = allocate_rows(format, x, sizes, &p.out);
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
  check("quantize", quantizers_of(format).rows(p, device.stream()));
  return out;
}
#endif

}  // namespace ltx::bindings
