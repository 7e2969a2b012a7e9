#include "rowwise/quantize.cuh"

namespace ltx::rowwise {

Quantizers int8_quantizers() {
  return quantizers_of<int8_t>();
}

}  // namespace ltx::rowwise
