// The ops that prepare a GEMM's weights, on every call: stored ones widened, and adapters packed.
#include <algorithm>
#include <numeric>

#include "bindings/library.h"
#include "bindings/weights.h"
#include "host/integer.h"
#include "rowwise/api.h"

namespace ltx::bindings {
namespace {

#if defined(CUDA_KERNEL)
using rowwise::Format;
using torch::headeronly::ScalarType;

Format format_of(const char* name, const Tensor& tensor) {
  if (tensor.scalar_type() == ScalarType::Float8_e4m3fn) return Format::kE4M3;
  if (tensor.scalar_type() == ScalarType::Float8_e5m2) return Format::kE5M2;
  if (tensor.scalar_type() == ScalarType::Char) return Format::kInt8;
  return static_cast<Format>(dtype_of(name, tensor));
}

// A contiguous matrix that is being filled.
struct Target {
  const Tensor& tensor;
  int64_t stride;
};

struct Window {
  int64_t first_row, rows, first_column, columns;
};

// Gathers pieces, and launches them together.
class Conversion {
 public:
  Conversion(const char* name, const Tensor& first, ScalarType dtype) : device_(name, first), first_(first) {
    require(dtype == ScalarType::Half || dtype == ScalarType::BFloat16 || dtype == ScalarType::Float, "dtype",
            "must be float16, bfloat16 or float32");
    p_.dtype = dtype == ScalarType::Half    ? Dtype::kFloat16
               : dtype == ScalarType::Float ? Dtype::kFloat32
                                            : Dtype::kBFloat16;
  }

  Tensor allocate(const Sizes& sizes) const { return bindings::allocate(first_, sizes, p_.dtype); }

  void copy(const char* name, const Tensor& from, Target to, Window window, float scale = 1.0f,
            const Tensor* device_scale = nullptr) {
    device_.require_here(name, from);
    require(from.is_contiguous(), name, "must be contiguous");
    rowwise::Piece piece{from.const_data_ptr(), format_of(name, from), scale};
    if (device_scale) piece.device_scale = scale_on(device_, *device_scale);
    add(name, piece, to, window);
  }

  void copy_scaled_rows(const Tensor& from, const Tensor& scales, const Tensor& to) {
    device_.require_here("weight", from);
    require(from.dim() == 2 && from.is_contiguous(), "weight", "must be a contiguous matrix");
    const RowScales data = row_scales_of(device_, "scales", scales, from.size(0));
    add("weight", {from.const_data_ptr(), format_of("weight", from), 1.0f, nullptr, data}, {to, from.size(1)},
        {0, from.size(0), 0, from.size(1)});
  }

  void clear(const char* name, Target to, Window window) { add(name, {}, to, window); }

  void flush() {
    if (p_.count > 0) check("convert", rowwise::convert(p_, device_.stream()));
    p_.count = 0;
  }

 private:
  void add(const char* name, rowwise::Piece piece, Target to, Window window) {
    const int64_t elements = window.rows * window.columns;
    require(elements <= rowwise::kMaxPieceElements, name, "must each have at most ",
            rowwise::kMaxPieceElements, " elements");
    if (elements == 0) return;
    const int64_t offset = window.first_row * to.stride + window.first_column;
    piece.to = static_cast<char*>(to.tensor.mutable_data_ptr()) + offset * size_of(p_.dtype);
    piece.to_stride = to.stride;
    piece.rows = window.rows;
    piece.columns = window.columns;
    p_.pieces[p_.count++] = piece;
    if (p_.count == rowwise::kMaxPieces) flush();
  }

  const DeviceScope device_;
  const Tensor& first_;
  rowwise::ConvertParams p_;
};

Tensors widen(const Tensors& tensors, ScalarType dtype) {
  require(!tensors.empty(), "tensors", "must not be empty");
  Conversion conversion("tensors", tensors.front(), dtype);
  Tensors widened;
  for (const Tensor& each : tensors) {
    const Tensor& out = widened.emplace_back(conversion.allocate(sizes_of(each)));
    conversion.copy("tensors", each, {out, 0}, {0, 1, 0, each.numel()});
  }
  conversion.flush();
  return widened;
}

Tensor dequantize(const Tensor& weight, const Tensor& scales, ScalarType dtype) {
  Conversion conversion("weight", weight, dtype);
  Tensor out = conversion.allocate(sizes_of(weight));
  conversion.copy_scaled_rows(weight, scales, out);
  conversion.flush();
  return out;
}
#endif

const Op kOps[] = {
    LTX_CUDA_OP(widen, "(Tensor[] tensors, ScalarType dtype) -> Tensor[]"),
    LTX_CUDA_OP(dequantize, "(Tensor weight, Tensor scales, ScalarType dtype) -> Tensor"),
    LTX_CUDA_OP(pack_lora,
                "(Tensor[] downs, Tensor[] ups, float[] scales, Tensor[] device_scales, int[] counts, "
                "int[] widths, ScalarType dtype) -> (Tensor, Tensor)"),
};

}  // namespace

#if defined(CUDA_KERNEL)
void require_shares(size_t adapters, const std::vector<double>& scales, const Tensors& device_scales,
                    const Sizes& counts, size_t layers) {
  require(scales.size() == adapters && (device_scales.empty() || device_scales.size() == adapters), "scales",
          "must be as many as ups");
  const auto is_share = [&](int64_t count) { return count >= 0 && count <= int64_t(adapters); };
  require(counts.size() == layers && std::all_of(counts.begin(), counts.end(), is_share) &&
              std::reduce(counts.begin(), counts.end()) == int64_t(adapters),
          "counts", "must share out the adapters, one count for each layer");
}

const float* scale_on(const DeviceScope& device, const Tensor& scale) {
  device.require_here("device_scales", scale);
  require(scale.scalar_type() == ScalarType::Float && scale.numel() == 1, "device_scales",
          "must be single float32 values");
  return static_cast<const float*>(scale.const_data_ptr());
}

TensorPair pack_lora(const Tensors& downs, const Tensors& ups, const std::vector<double>& scales,
                     const Tensors& device_scales, const Sizes& counts, const Sizes& widths,
                     ScalarType dtype) {
  const size_t adapters = downs.size();
  require(adapters > 0 && downs.front().dim() == 2, "downs", "must hold matrices");
  require(ups.size() == adapters, "ups", "must be as many as downs");
  require_shares(adapters, scales, device_scales, counts, widths.size());
  require(*std::min_element(widths.begin(), widths.end()) >= 0, "widths", "must not be negative");
  const int64_t k = downs.front().size(1), layers = counts.size();
  int64_t rank = 0;
  for (int64_t layer = 0, next = 0; layer < layers; ++layer) {
    int64_t own = 0;
    for (const int64_t end = next + counts[layer]; next < end; own += downs[next++].size(0)) {
      require(downs[next].dim() == 2 && downs[next].size(1) == k, "downs", "must be [rank, K], with one K");
      require(sizes_of(ups[next]) == Sizes{widths[layer], downs[next].size(0)}, "ups", "must be [N, rank]");
    }
    rank = std::max(rank, round_up(own, kVectorBytes / 2));
  }

  Conversion conversion("downs", downs.front(), dtype);
  const Tensor down = conversion.allocate({layers * rank, k});
  const Tensor up = conversion.allocate({std::reduce(widths.begin(), widths.end()), rank});
  for (int64_t layer = 0, next = 0, first_row = 0; layer < layers; first_row += widths[layer++]) {
    int64_t filled = 0;
    for (const int64_t end = next + counts[layer]; next < end; filled += downs[next++].size(0)) {
      const int64_t own = downs[next].size(0);
      conversion.copy("downs", downs[next], {down, k}, {layer * rank + filled, own, 0, k});
      conversion.copy("ups", ups[next], {up, rank}, {first_row, widths[layer], filled, own}, scales[next],
                      device_scales.empty() ? nullptr : &device_scales[next]);
    }
    conversion.clear("downs", {down, k}, {layer * rank + filled, rank - filled, 0, k});
    conversion.clear("ups", {up, rank}, {first_row, widths[layer], filled, rank - filled});
  }
  conversion.flush();
  return {down, up};
}
#endif

}  // namespace ltx::bindings
