// out = residual + (gate + gate_table) * activation(x W^T + bias), all of one dtype. x is [M, K], W [N, K].
#pragma once

#include <cstdint>

#include "host/device_facts.h"

namespace ltx::gemm {

constexpr int kMaxProjections = 3;
constexpr int kMinRowsPerGate = 208;  // a tile then meets at most two rows of a shared gate
constexpr int kMaxGemvM = 16, kMaxDecodeM = 256;
constexpr int64_t kMaxMK = 1 << 30;  // it leaves headroom in the kernels' 32-bit indices
constexpr int kAppendHeadDimMultiple = 16;

// Rows of contiguous values. The stride counts elements.
struct Matrix {
  const void* data = nullptr;
  int64_t stride = 0;

  constexpr explicit operator bool() const { return data != nullptr; }
};

struct Projection {
  Matrix weight;
  const void* bias = nullptr;  // contiguous, optional
  void* out = nullptr;         // contiguous, [M, N]
  int n = 0;
};

enum class Activation { kNone, kGelu, kGeluTanh, kSilu };

// Adapters, after their down-projection: each projection gains its columns of x times its rows of the weight.
// Both are contiguous and of the outputs' dtype. kSimt and kTcgen05 take none.
struct Lora {
  const void* x = nullptr;       // [M, count * rank]
  const void* weight = nullptr;  // [the sum of all N, rank]
  int rank = 0;                  // a multiple of 8
  // The projections are rounded before they gain anything, as in PEFT. It needs kWgmma, and 16 bits.
  bool rounds_first = false;

  constexpr explicit operator bool() const { return rank > 0; }
};

// Only `k` may be zero.
struct Params {
  Matrix x;
  int m = 0, k = 0;
  Dtype dtype = Dtype::kFloat32;
  Projection projections[kMaxProjections];  // of the same x, each into its own output
  int count = 1;
  // Two projections of one size give activation(first) * second, in the first one's output.
  bool glu = false;
  Activation activation = Activation::kNone;
  // Optional, and for a single projection. Their rows are aligned to 16 bytes if the output's are.
  Matrix gate, gate_table, residual;
  int rows_per_gate = 1;  // that share a row of `gate`: one, all, or at least kMinRowsPerGate
  Lora lora;
};

// x and the weights have 8 bits, and a scale for each row; `dtype` is that of all else. `k` and the
// strides of x and the weights count pairs, so plans, tiles and tensor maps are those of the 16-bit types.
struct ScaledParams : Params {
  const float* x_scales = nullptr;
  const float* weight_scales[kMaxProjections] = {};  // none for a weight that was stored in e4m3
};

struct Int8Params : ScaledParams {};

struct Fp8Params : ScaledParams {
  bool has_e4m3_bias[kMaxProjections] = {};  // as a stored weight has
  // With these the output is e4m3 too: a single one, with no gate or residual. See row_scales.cuh.
  float* out_scales = nullptr;
  const float* x_norms = nullptr;       // L2, of each row
  const float* weight_norms = nullptr;  // optional
  float* bounds = nullptr;              // a BoundsWorkspace
};

// Where things lie in Fp8Params::bounds: the largest of each term's weights, then the rows' norms that the
// launch has to find itself.
struct BoundsWorkspace {
  static constexpr int kWeight = 0, kBias = 1, kLora = 2, kFirstNorm = 3;
  int lora_weight_norms, lora_x_norms, end;

  constexpr explicit BoundsWorkspace(const Fp8Params& p)
      : lora_weight_norms(kFirstNorm + (p.weight_norms ? 0 : p.projections[0].n)),
        lora_x_norms(lora_weight_norms + (p.lora ? p.projections[0].n : 0)),
        end(lora_x_norms + (p.lora ? p.m : 0)) {}
};

// An RMSNorm; an absent one has no weight.
struct Norm {
  const void* weight = nullptr;
  float eps = 0.0f;
  bool unit_offset = false;  // it scales by 1 + weight
};

// [batch, capacity, heads, head_dim] with contiguous heads. Strides count elements.
struct KVCache {
  void* data = nullptr;
  int64_t batch_stride = 0, token_stride = 0, head_stride = 0;
};

// Takes three projections to attention's inputs: rotates the halves of each head of q and k, and writes
// k and v to the KV cache at lengths - 1, if that is within its capacity.
struct KVAppend {
  int head_dim = 0;    // a multiple of kAppendHeadDimMultiple; zero for no append
  int rotary_dim = 0;  // the first columns of a head, which turn; even
  Norm norms[2];       // of q and of k, or neither
  bool norms_span_heads = false;
  Matrix cos, sin;  // fp32
  void* queries = nullptr;
  KVCache keys, values;
  int capacity = 0;
  const int32_t* lengths = nullptr;
  int64_t lengths_stride = 1;
};

// One step of decoding, in which each row is a sample. A norm and 8-bit weights need Kernel::kGemv.
struct DecodeParams : Params {
  bool has_settled_weights = false;  // no launch that may still be running writes them
  KVAppend append;
  // With them the weights have 8 bits and no rotation, K is a multiple of 16, and their strides count pairs.
  RowScales weight_scales[kMaxProjections];
  EightBit weight_format = EightBit::kInt8;

  constexpr bool has_8_bit_weights() const { return weight_scales[0].data != nullptr; }
  // If not, the projections need outputs, and a second kernel appends.
  constexpr bool appends_in_gemv() const {
    return m <= kMaxGemvM && append.head_dim && append.rotary_dim == append.head_dim &&
           !append.norms[0].weight;
  }
};

enum class Kernel { kSimt, kMma, kWgmma, kGemv, kTcgen05, kSplitK };

struct Plan {
  Kernel kernel = Kernel::kSimt;
  bool turing = false;  // the sm_75 build of kMma or kGemv
  int tile_m = 0;
  int shared_bytes = 0;
  int stages = 0;            // of kMma, kWgmma and kSplitK
  bool cooperative = false;  // in kWgmma, or else ping-pong; see tiles.h
  int splits = 1;            // of K, in kSplitK
};

Plan make_plan(const DecodeParams& params, const DeviceFacts& device);
Plan make_plan(const Int8Params& params, const DeviceFacts& device);
Plan make_plan(const Fp8Params& params, const DeviceFacts& device);

// Whether every row of the outputs is aligned to 16 bytes.
bool has_aligned_outputs(const Params& params);

Status linear(const DecodeParams& params, const Plan& plan, const DeviceFacts& device, Stream stream);
Status linear(const Int8Params& params, const Plan& plan, const DeviceFacts& device, Stream stream);
Status linear(const Fp8Params& params, const Plan& plan, const DeviceFacts& device, Stream stream);

}  // namespace ltx::gemm
