// softmax(scale * q k^T + mask) v. A query that sees no key gets zeros, and a log-sum-exp of -inf.
#pragma once

#include <cmath>
#include <cstdint>

#include "host/device_facts.h"
#include "host/dtype.h"
#include "host/status.h"

namespace ltx::attention {

constexpr int kMaxHeadDim = 256, kHeadDimMultiple = 8;
constexpr int64_t kMaxRows = 1 << 30;  // of q or k: it leaves headroom in the kernels' 32-bit indices

// [batch, seqlen, heads, head_dim] with contiguous, 16-byte aligned heads. Strides count elements.
struct Heads {
  const void* data = nullptr;
  int64_t batch_stride = 0, token_stride = 0, head_stride = 0;
};

// Broadcast to [batch, heads, seqlen_q, seqlen_k]. Strides are in bytes.
struct Mask {
  const void* data = nullptr;
  int64_t batch_stride = 0, head_stride = 0, query_stride = 0, key_stride = 0;
  bool boolean = false;           // true attends
  Dtype dtype = Dtype::kFloat32;  // of an additive mask
};

// For a softmax in base 2. Made on the host, it is an operand from the constant bank and takes no register.
struct SoftmaxScale {
  float usual = 1.0f;
  float exact = 1.0f;  // the next power of two, for huge scores: see ScoreScale

  static SoftmaxScale of(double scale) {
    const float usual = scale * M_LOG2E;
    return {usual, static_cast<float>(std::exp2(std::ceil(std::log2(double{usual}))))};
  }
};

// Only `seqlen_k` may be zero.
struct Params {
  Heads q, k, v;
  Mask mask;
  const int32_t* kv_lengths = nullptr;  // [batch]; nothing past a length is used, be it NaN
  int64_t kv_lengths_stride = 1;
  void* out = nullptr;          // contiguous, like q
  float* lse = nullptr;         // [batch, heads, seqlen_q], optional
  float* out_scales = nullptr;  // [batch, seqlen_q]; with them `out` is e4m3. Only kWgmma takes them.
  float* workspace = nullptr;   // Plan::workspace_floats
  int batch = 0, seqlen_q = 0, seqlen_k = 0, heads = 0, kv_heads = 0, head_dim = 0;
  Dtype dtype = Dtype::kFloat32;
  SoftmaxScale scale;
  float softcap = 0.0f;  // unless zero, q k^T becomes softcap * tanh(q k^T / softcap), before its scale
  // A query sees this many keys, ending at its own; the last query's is the last valid key.
  // Zero means that it sees all; causal attention is a window of `seqlen_k`.
  int window = 0;
};

enum class Kernel { kSimt, kMma, kWgmma, kDecode, kTcgen05 };

struct Plan {
  Kernel kernel = Kernel::kSimt;
  bool turing = false;      // the sm_75 build of kMma or kDecode
  int padded_head_dim = 0;  // the head_dim that the kernel is compiled for
  int shared_bytes = 0;     // of a block
  int splits = 1;           // split-KV, in kDecode
  int64_t workspace_floats = 0;
};

Plan make_plan(const Params& params, const DeviceFacts& device);

// The workspace that an e4m3 output needs, or zero if this plan cannot write one.
int64_t fp8_workspace_floats(const Params& params, const Plan& plan);

Status forward(const Params& params, const Plan& plan, const DeviceFacts& device, Stream stream);

}  // namespace ltx::attention
