// Launchers of the memory-bound kernels. Outputs are contiguous and have the dtype of the first input.
#pragma once

#include <cstdint>

#include "host/dtype.h"
#include "host/status.h"

namespace ltx::rowwise {

constexpr int kRowDims = 3;

// A tensor as rows of `width` elements. None of the sizes is zero.
struct Shape {
  int64_t sizes[kRowDims] = {1, 1, 1};
  int64_t width = 1;

  constexpr int64_t rows() const { return sizes[0] * sizes[1] * sizes[2]; }
};

// An input, broadcast to a Shape. Strides are in bytes; an absent input has no data.
struct Operand {
  const void* data = nullptr;
  int64_t row_strides[kRowDims] = {};
  int64_t column_stride = 0;
  Dtype dtype = Dtype::kFloat32;

  constexpr explicit operator bool() const { return data != nullptr; }
};

// sum = residual + (gate + gate_table) * x, rounded; without a residual, x stands for it
// out = (norm(sum) * weight + bias) * (1 + scale + scale_table) + shift + shift_table
// The weight, the bias and the tables are one row each. Scale and shift come together, as do their
// two tables, and the gate and its table. Modulation after a residual has tables.
struct NormParams {
  Shape shape;
  Operand x, residual, gate, gate_table;
  Operand weight, bias;
  Operand scale, scale_table, shift, shift_table;
  void* sum = nullptr;
  void* out = nullptr;
  float eps = 0.0f;
  bool centered = false;  // LayerNorm, not RMSNorm
};

Status norm(const NormParams& params, Stream stream);

// A row is its e4m3 values times its scale, which takes the largest of them to 448.
struct QuantizedRows {
  void* values = nullptr;
  float* scales = nullptr;
  float* norms = nullptr;  // L2
};

struct QuantizeParams {
  Shape shape;
  Operand x;
  QuantizedRows out;
};

constexpr int kMaxStackedMatrices = 8;

// Contiguous, aligned matrices of one width and dtype, as the rows of one output.
struct QuantizeStackParams {
  const void* matrices[kMaxStackedMatrices] = {};
  uint32_t first_rows[kMaxStackedMatrices + 1] = {};  // in the output; the last is its number of rows
  int count = 0, width = 0;
  Dtype dtype = Dtype::kBFloat16;
  QuantizedRows out;
};

// `quantized` stands for `out`.
struct QuantizedNormParams : NormParams {
  QuantizedRows quantized;
};

// For what plan.h says that they take. They are weak: a build without sm_90 leaves them out.
__attribute__((weak)) Status quantize(const QuantizeParams& params, Stream stream);
__attribute__((weak)) Status quantize_stack(const QuantizeStackParams& params, Stream stream);
__attribute__((weak)) Status quantized_norm(const QuantizedNormParams& params, Stream stream);

enum class Activation { kGelu, kGeluTanh, kSilu };

// out = activation(x) * factor; the factor is optional and has x's dtype
struct ActivationParams {
  Shape shape;
  Operand x, factor;
  void* out = nullptr;
  Activation activation = Activation::kGelu;
};

Status activate(const ActivationParams& params, Stream stream);

// out = residual + (gate + gate_table) * x, all of one dtype
struct GatedAddParams {
  Shape shape;
  Operand x, residual, gate, gate_table;
  void* out = nullptr;
};

Status gated_add(const GatedAddParams& params, Stream stream);

enum class Pairing {
  kHalves,           // element i with element i + D/2
  kAdjacent,         // element 2i with element 2i + 1
  kAdjacentCompact,  // the same, from tables that hold one value a pair
};

// Queries or keys. Here the rows are (batch, token, head).
struct RopeInput {
  Operand x, weight;
  void* out = nullptr;
  int64_t heads = 0;
};

// out = rotate(x), or rotate(rmsnorm(x) * weight), for q and for k unless it has no heads.
struct RopeParams {
  int64_t batch = 0, tokens = 0, head_size = 0;
  RopeInput q, k;
  Operand cos, sin;
  Pairing pairing = Pairing::kHalves;
  bool normalized = false;
  float eps = 0.0f;
};

Status rope(const RopeParams& params, Stream stream);

// Adjacent pair i of an axis of width d turns by position * theta^(-2i/d).
struct Rope3dParams {
  Shape shape;  // (batch, token, head)
  Operand x;
  void* out = nullptr;
  int64_t grid[3] = {};
  int64_t axis_widths[3] = {};
  float theta = 0.0f;
};

Status rope_3d(const Rope3dParams& params, Stream stream);

}  // namespace ltx::rowwise
