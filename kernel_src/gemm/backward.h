// The backward pass of frozen layers with adapters, on Hopper. Operands have 16 bits and are read as they
// lie, with rows aligned to 16 bytes: nothing is transposed in memory.
#pragma once

#include "gemm/api.h"

namespace ltx::gemm {

// The gradient of the input that some layers share: the sum of `grad W` over them, rounded, plus
// `lora.x lora.weight`, which are [M, rank] and [rank, K]. The one projection has only the result and its
// width, K. There is no epilogue.
struct DgradParams : Params {
  struct Layer {
    Matrix grad, weight;  // [M, n] and [n, K]
    int n = 0;
  };
  Layer layers[kMaxProjections];
  int layer_count = 0;

  void add(const Layer& layer);  // also keeps `k`, which counts whole K tiles
};

// out = scale * wide thin[:, first_column : first_column + columns]
struct ThinGemm {
  Matrix wide, thin;  // [rows, k], or its transpose; and [k, any]
  int rows = 0, k = 0, first_column = 0, columns = 0;
  void* out = nullptr;  // fp32, or of the operands' dtype
  bool is_fp32 = false;
  int64_t row_stride = 0, column_stride = 0;  // of `out`, in elements
  float scale = 1.0f;
  const float* device_scale = nullptr;  // a further factor
};

constexpr int kMaxThinGemms = 2 * kMaxProjections;

// GEMMs that are as narrow as a rank, in one launch. None is empty.
struct ThinParams {
  ThinGemm gemms[kMaxThinGemms];
  int count = 0;
  bool has_transposed_wides = false;
  Dtype dtype = Dtype::kBFloat16;
};

Plan make_plan(const DgradParams& params, const DeviceFacts& device);
Plan make_plan(const ThinParams& params, const DeviceFacts& device);

Status linear(const DgradParams& params, const Plan& plan, const DeviceFacts& device, Stream stream);
Status linear(const ThinParams& params, const Plan& plan, const DeviceFacts& device, Stream stream);

}  // namespace ltx::gemm
