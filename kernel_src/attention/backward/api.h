// The gradients of attention over few keys, as a text's are, on Hopper. They repeat bit for bit.
#pragma once

#include "attention/api.h"

namespace ltx::attention {

// All tensors are contiguous and have 16 bits, none is empty, and head_dim is 64 or 128. `out` and `lse` are
// the forward pass's. Heads are not grouped, and only a mask that is the same for all queries hides keys.
struct BackwardParams : Params {
  const void* grad = nullptr;
  void *grad_q = nullptr, *grad_k = nullptr, *grad_v = nullptr;
  float* deltas = nullptr;  // a workspace like `lse`
};

Status backward(const BackwardParams& params, const DeviceFacts& device, Stream stream);

}  // namespace ltx::attention
