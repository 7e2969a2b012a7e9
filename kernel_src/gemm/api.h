// out = residual + (gate + gate_table) * activation(x W^T + bias), all of one dtype.
// The product is rounded to that dtype before the activation, as it is in PyTorch.
#pragma once

#include <cstdint>

#include "host/device_facts.h"
#include "rowwise/api.h"

namespace ltx::gemm {

constexpr int kMaxProjections = 3;

// Rows of `depth` contiguous values. The stride counts elements.
struct Matrix {
  const void* data = nullptr;
  int64_t stride = 0;
};

struct Projection {
  Matrix weight;
  const void* bias = nullptr;  // contiguous, optional
  void* out = nullptr;         // contiguous, [tokens, features]
  int features = 0;
};

enum class Activation { kNone, kGelu, kGeluTanh, kSilu };

// Only `depth` may be zero.
struct Params {
  Matrix x;
  int tokens = 0, depth = 0;
  Dtype dtype = Dtype::kFloat32;
  Projection projections[kMaxProjections];  // of the same x, each into its own output
  int count = 1;
  // Two projections of one size give activation(first) * second, in the first one's output.
  bool paired = false;
  Activation activation = Activation::kNone;
  // Optional, and for a single output. The rows of `rows` are the tokens.
  rowwise::Shape rows;
  rowwise::Operand gate, gate_table, residual;
};

// x and the weights are e4m3, with a scale for each row; `dtype` is that of all else. `depth` and the
// matrices' strides count pairs of values, so plans, tiles and tensor maps are those of the 16-bit types.
struct Fp8Params : Params {
  const float* x_scales = nullptr;
  const float* weight_scales[kMaxProjections] = {};
  // With these the output is e4m3 too: a single one, with no gate or residual. See fp8_scales.cuh.
  float* out_scales = nullptr;
  const float* x_norms = nullptr;
  const float* reach = nullptr;  // the largest L2 norm of a row of weights, then the largest |bias|
};

enum class Kernel { kPlain, kMma, kWgmma };

struct Plan {
  Kernel kernel = Kernel::kPlain;
  bool turing = false;  // the sm_75 build of kMma
  int tile_tokens = 0;
  int shared_bytes = 0;
};

Plan make_plan(const Params& params, const DeviceFacts& device);

// Whether the epilogue can use 16-byte accesses and 32-bit indices.
bool has_vector_epilogue(const Params& params);

Status linear(const Params& params, const Plan& plan, const DeviceFacts& device, Stream stream);

// Needs a plan for kWgmma. It is weak: a build without sm_90 leaves it out.
__attribute__((weak)) Status linear_fp8(const Fp8Params& params, const Plan& plan, const DeviceFacts& device,
                                        Stream stream);

}  // namespace ltx::gemm
