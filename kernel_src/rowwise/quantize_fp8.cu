// Built for Hopper, like the GEMM that reads these rows.
#include "rowwise/quantize.cuh"

namespace ltx::rowwise {

Quantizers fp8_quantizers() {
  return quantizers_of<E4M3>();
}

}  // namespace ltx::rowwise
