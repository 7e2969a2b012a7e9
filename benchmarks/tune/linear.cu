// One config of a GEMM, behind a C function. The tuning tool writes config.h.
#include "config.h"  // KERNEL_*, OVERRIDES
#include "gemm/gemv_kernel.cuh"
#include "gemm/wgmma_kernel.cuh"
#include "host/device_facts.cu"

namespace ltx::gemm {

#if KERNEL_gemv
using Defaults = GemvTiles;
#else
using Defaults = PingPongTiles<192>;
#endif

struct Tuned : Defaults {
  OVERRIDES
};

// Contiguous bf16 (x, weight, bias, gate, residual, out); with FP8, the scales of x and of the weight
// follow. `sizes` is (M, N, K, gelu, samples).
extern "C" __attribute__((visibility("default"))) const char* run(void* const* tensors, const int* sizes,
                                                                  Stream stream) {
  using T = __nv_bfloat16;
#if KERNEL_fp8
  Fp8Params p;
  p.x_scales = static_cast<const float*>(tensors[6]);
  p.weight_scales[0] = static_cast<const float*>(tensors[7]);
  p.k = sizes[2] / 2;
#else
  DecodeParams p;
  p.k = sizes[2];
#endif
  p.m = sizes[0];
  p.dtype = Dtype::kBFloat16;
  p.activation = sizes[3] ? Activation::kGeluTanh : Activation::kNone;
  p.x = {tensors[0], p.k};
  p.projections[0] = {{tensors[1], p.k}, tensors[2], tensors[5], sizes[1]};
  p.gate = {tensors[3], sizes[1]};
  p.rows_per_gate = p.m / sizes[4];
  p.residual = {tensors[4], sizes[1]};

  DeviceFacts device;
  if (const Status status = get_device_facts(&device); !status.ok()) return status.error;
#if KERNEL_gemv
  if (p.m > kMaxGemvM) return "M is too large for the GEMV kernel";
  return launch_gemv<T, Tuned>(p, device, stream).error;
#else
  return launch_wgmma<T, Tuned>(p, device, stream).error;
#endif
}

}  // namespace ltx::gemm
