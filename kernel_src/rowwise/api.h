// Launchers of the memory-bound kernels. Outputs are contiguous and have the dtype of the first input.
#pragma once

#include <cstdint>

#include "host/device_facts.h"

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
  bool centered = false;      // LayerNorm, not RMSNorm
  bool rounds_first = false;  // before the weight of an RMSNorm with no modulation, as transformers does
};

Status norm(const NormParams& params, Stream stream);

struct QuantizedRows {
  EightBit format = EightBit::kE4M3;
  void* values = nullptr;
  float* scales = nullptr;
  float* norms = nullptr;  // L2, for e4m3 alone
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

// One format's launchers, for what plan.h says that they take.
struct Quantizers {
  Status (*rows)(const QuantizeParams& params, Stream stream);
  Status (*stack)(const QuantizeStackParams& params, Stream stream);
  Status (*norm)(const QuantizedNormParams& params, Stream stream);
};

Quantizers int8_quantizers();
__attribute__((weak)) Quantizers fp8_quantizers();  // a build without sm_90 leaves it out

enum class Activation { kGelu, kGeluTanh, kSilu };

// out = activation(x) * factor; the factor is optional and has x's dtype
struct ActivationParams {
  Shape shape;
  Operand x, factor;
  void* out = nullptr;
  Activation activation = Activation::kGelu;
  bool rounds_first = false;  // SiLU before its factor, as PyTorch's two ops do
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
  int64_t batch = 0, tokens = 0, head_dim = 0;
  RopeInput q, k;
  Operand cos, sin;
  Pairing pairing = Pairing::kHalves;
  bool normalized = false;
  float eps = 0.0f;
  bool rounds_first = false;  // each product before their sum, as transformers does; for halves with no norm
};

Status rope(const RopeParams& params, Stream stream);

constexpr int kMaxWideRopeWidth = 8192;

// As `rope` with its norm, but that spans all of a token's heads, and so do the weights. The tables hold one
// value a pair, in either pairing, and have q's dtype or fp32. q and any k have one shape and 16 bits, halves
// of whole vectors, and at most kMaxWideRopeWidth columns. Every input is vectorizable.
Status wide_norm_rope(const RopeParams& params, Stream stream);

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

// The backward kernels. Rows are whole 16-byte vectors, and every input is vectorizable.

// The parameter gradients that are reduced over rows. A table shares its parameter's, and a bias the shift's.
enum ParamGrad { kWeight, kScale, kShift, kGate, kParamGrads };

// A gradient summed over each of `groups` equal runs of rows.
struct Reduction {
  ParamGrad param = kWeight;
  int64_t groups = 1;
  void* out = nullptr;
  Dtype dtype = Dtype::kFloat32;
};

struct Reductions {
  Reduction items[2 * kParamGrads];
  int count = 0;

  const Reduction* begin() const { return items; }
  const Reduction* end() const { return items + count; }
};

// The gradients of
//   sum = residual + (gate + gate_table) * update
//   out = norm(sum) * weight * (1 + scale + scale_table) + shift
// Without `grad` there is no norm. The weight has any dtype, and the other inputs share one.
struct NormBackwardParams {
  Shape shape;
  Operand grad, grad_sum;  // of the two results
  Operand sum, weight, scale, scale_table;
  Operand update, gate, gate_table;  // the update is only needed for the gate's gradient
  void* grad_residual = nullptr;     // with a norm
  void* grad_update = nullptr;       // with a gate
  void* grad_scale = nullptr;        // these two for parameters with a row for every row
  void* grad_gate = nullptr;
  float eps = 0.0f;
  bool centered = false;

  constexpr Dtype dtype() const { return grad ? grad.dtype : grad_sum.dtype; }
};

// Which gradients a kernel has registers for.
enum class NormVariant { kWeighted, kAffine, kModulated, kGated, kGateAlone };

constexpr bool has_grad(NormVariant variant, ParamGrad param) {
  switch (variant) {
    case NormVariant::kWeighted: return param == kWeight;
    case NormVariant::kAffine: return param == kWeight || param == kShift;
    case NormVariant::kModulated: return param != kGate;
    case NormVariant::kGated: return param != kWeight;
    default: return param == kGate;
  }
}

// That are sure to fit on a multiprocessor: 96 registers each for one gradient, 128 for more.
constexpr int resident_threads(NormVariant variant) {
  return variant == NormVariant::kWeighted || variant == NormVariant::kGateAlone ? 640 : 512;
}

constexpr int kSharedBlockThreads = 256;  // the most in a block of several rows

// Each group of rows is dealt to `chunks` blocks, which accumulate in registers and leave partial sums in the
// workspace. So the order of a sum depends on the shape and the number of multiprocessors alone.
struct NormBackwardPlan {
  NormVariant variant;
  int threads_per_row;
  int rows_per_block;
  int64_t groups;
  int64_t chunks;
  int64_t grad_offsets[kParamGrads];  // in the workspace; negative if no reduction wants it
  int64_t workspace_floats;
  Status status;
};

// Of any two reductions' groups, one divides the other.
NormBackwardPlan plan_norm_backward(const NormBackwardParams& params, const Reductions& reductions,
                                    const DeviceFacts& device);

Status norm_backward(const NormBackwardParams& params, const Reductions& reductions,
                     const NormBackwardPlan& plan, float* workspace, Stream stream);

// Adds up what the blocks of norm_backward left in the workspace.
Status reduce_grads(const Reductions& reductions, const NormBackwardPlan& plan, int64_t width,
                    const float* workspace, Stream stream);

// The gradients of activation(x) * factor, where the factor is optional. All have one dtype.
struct ActivationBackwardParams {
  Shape shape;
  Operand grad, x, factor;
  void* grad_x = nullptr;
  void* grad_factor = nullptr;
  int64_t out_width = 0;  // from one row of a gradient to the next, so that the two can be halves of one
  Activation activation = Activation::kGelu;
};

Status activation_backward(const ActivationBackwardParams& params, Stream stream);

// The transpose of `rope` without its norm: the inputs are the results' gradients. Both tables
// have their dtype, or fp32.
Status rope_backward(const RopeParams& params, Stream stream);

// A Dtype, or one of the formats that weights are stored in.
enum class Format { kFloat16, kBFloat16, kFloat32, kE4M3, kE5M2, kInt8 };
static_assert(int(Format::kBFloat16) == int(Dtype::kBFloat16) &&
              int(Format::kFloat32) == int(Dtype::kFloat32));

constexpr int kMaxPieces = 16;
constexpr int64_t kMaxPieceElements = 1 << 30;  // it leaves headroom in 32-bit indices

// to = scale * device_scale * from, for a contiguous matrix that is not empty.
struct Piece {
  const void* from = nullptr;  // none for zeros
  Format format = Format::kFloat16;
  float scale = 1.0f;
  const float* device_scale = nullptr;  // optional
  RowScales row_scales;                 // optional, in place of the other two
  void* to = nullptr;
  int64_t to_stride = 0;  // in elements
  uint32_t rows = 0, columns = 0;
};

struct ConvertParams {
  Piece pieces[kMaxPieces];
  int count = 0;
  Dtype dtype = Dtype::kFloat32;  // of what is written
};

Status convert(const ConvertParams& params, Stream stream);

constexpr int kMaxClasses = 1 << 30;  // it leaves headroom in 32-bit indices

// All are contiguous. A row whose label is neither a class nor `ignore_index` gets NaN.
struct CrossEntropyParams {
  const void* logits = nullptr;
  const int64_t* labels = nullptr;
  int64_t ignore_index = 0;
  int rows = 0, classes = 0;
  Dtype dtype = Dtype::kFloat32;
  float *losses = nullptr, *lse = nullptr;
  // With it the launch is the backward pass, and reads the two above: `losses` holds their gradients.
  void* grad_logits = nullptr;
};

Status cross_entropy(const CrossEntropyParams& params, Stream stream);

constexpr int kMaxRopeAxes = 3, kMaxSinusoids = 1 << 20;
constexpr int kMaxTableRows = 1 << 30;  // it leaves headroom in 32-bit indices

struct RopeAxis {
  int steps = 1, tokens_per_step = 1;  // of a grid
  float scale = 1.0f, inverse_extent = 1.0f;
};

// LTX's tables, [batch, tokens, width]: the axes take turns at each frequency, after width % axes zero
// angles.
struct RopeTablesParams {
  const float* coords = nullptr;  // [batch, axes, tokens, the two ends of an interval], or none for a grid
  int64_t strides[4] = {};
  RopeAxis axes[kMaxRopeAxes];
  int batch = 0, tokens = 0, axis_count = 0, width = 0;
  double theta = 0.0;
  bool in_fp64 = false;  // the frequencies
  float *cos = nullptr, *sin = nullptr;
};

Status rope_tables(const RopeTablesParams& params, Stream stream);

// The sines and cosines of scale * timestep * exp(log_lowest * i * inverse_span), side by side.
struct TimestepParams {
  RowScales timesteps;
  int count = 0, frequencies = 0;
  float log_lowest = 0.0f, inverse_span = 0.0f, scale = 1.0f;
  bool cos_first = false;
  float* out = nullptr;
};

Status timestep_embedding(const TimestepParams& params, Stream stream);

}  // namespace ltx::rowwise
