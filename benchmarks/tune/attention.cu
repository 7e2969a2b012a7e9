// One config of one attention kernel, behind a C function. The tuning tool writes config.h.
#include "config.h"  // KERNEL_*, HEAD_DIM, KEY_BIAS, OVERRIDES

#if KERNEL_wgmma
#include "attention/wgmma_kernel.cuh"
#define DEFAULTS WgmmaTiles<HEAD_DIM>
#elif KERNEL_mma
#include "attention/mma_kernel.cuh"
#define DEFAULTS MmaTiles<HEAD_DIM>
#else
#include "attention/decode_kernel.cuh"
#define DEFAULTS DecodeTiles<HEAD_DIM, false>
#endif
#include "host/device_facts.cu"

namespace ltx::attention {

struct Defaults : DEFAULTS {
  static constexpr int kSplits = 1;  // in the package the plan chooses
};

struct Tuned : Defaults {
  OVERRIDES
};

// Contiguous bf16 tensors; `sizes` is (batch, heads, kv_heads, queries, keys, head_dim, causal).
extern "C" __attribute__((visibility("default"))) const char* run(void* const* tensors, const int* sizes,
                                                                  Stream stream) {
  using T = __nv_bfloat16;
  Params p;
  p.batch = sizes[0], p.heads = sizes[1], p.kv_heads = sizes[2];
  p.seqlen_q = sizes[3], p.seqlen_k = sizes[4], p.head_dim = sizes[5];
  p.window = sizes[6] ? p.seqlen_k : 0;
  p.dtype = Dtype::kBFloat16;
  p.scale = SoftmaxScale::of(1 / std::sqrt(p.head_dim));
  const auto contiguous = [&](const void* data, int64_t tokens, int64_t heads) {
    return Heads{data, tokens * heads * p.head_dim, heads * p.head_dim, p.head_dim};
  };
  p.q = contiguous(tensors[0], p.seqlen_q, p.heads);
  p.k = contiguous(tensors[1], p.seqlen_k, p.kv_heads);
  p.v = contiguous(tensors[2], p.seqlen_k, p.kv_heads);
  p.mask = {tensors[3], int64_t{2} * p.seqlen_k, 0, 0, 2, false, Dtype::kBFloat16};
  p.out = tensors[4];
  p.workspace = static_cast<float*>(tensors[5]);

  DeviceFacts device;
  if (const Status status = get_device_facts(&device); !status.ok()) return status.error;
#if KERNEL_wgmma
  return launch_wgmma<T, Tuned, KEY_BIAS>(p, device, stream).error;
#elif KERNEL_mma
  return launch_mma<T, Tuned, KEY_BIAS>(p, device, stream).error;
#else
  return launch_decode<T, Tuned>(p, Tuned::kSplits, stream).error;
#endif
}

}  // namespace ltx::attention
