// One config of the Hopper product, behind a C function. The tuning tool writes config.h.
#include "config.h"  // FP8, OVERRIDES
#include "gemm/plan.cpp"
#include "gemm/wgmma_kernel.cuh"
#include "host/device_facts.cu"
#include "rowwise/plan.cpp"

namespace ltx::gemm {

using Defaults = WgmmaTiles<192>;

struct Tuned : Defaults {
  OVERRIDES
};

// Contiguous bf16 (x, weight, bias, gate, residual, out) for two samples; with FP8, the scales of x and
// of the weight follow. `sizes` is (tokens, features, depth, gelu).
extern "C" __attribute__((visibility("default"))) const char* run(void* const* tensors, const int* sizes,
                                                                  Stream stream) {
  const int64_t features = sizes[1], row_bytes = 2 * features, half = sizes[0] / 2;
#if FP8
  Fp8Params p;
  p.x_scales = static_cast<const float*>(tensors[6]);
  p.weight_scales[0] = static_cast<const float*>(tensors[7]);
#else
  Params p;
#endif
  p.tokens = sizes[0], p.depth = FP8 ? sizes[2] / 2 : sizes[2];
  p.dtype = Dtype::kBFloat16;
  p.activation = sizes[3] ? Activation::kGeluTanh : Activation::kNone;
  p.x = {tensors[0], p.depth};
  p.projections[0] = {{tensors[1], p.depth}, tensors[2], tensors[5], sizes[1]};
  p.rows = {{1, 2, half}, features};
  p.gate = {tensors[3], {0, row_bytes, 0}, 2, p.dtype};
  p.residual = {tensors[4], {0, half * row_bytes, row_bytes}, 2, p.dtype};

  DeviceFacts device;
  if (const Status status = get_device_facts(&device); !status.ok()) return status.error;
  return launch_wgmma<__nv_bfloat16, Tuned>(p, device, stream).error;
}

}  // namespace ltx::gemm
