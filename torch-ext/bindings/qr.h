// Both ops take matrices [..., m, n] and return fp32. `arch`, if not zero, picks an older card's kernels.
#pragma once

#include <tuple>

#include "bindings/tensor.h"

namespace ltx::bindings {

// The packed factors, and tau.
std::tuple<Tensor, Tensor> geqrf(const Tensor& a, int64_t arch);
// Q and R. `mode` counts "reduced", "complete" and "r"; with the last, Q has shape [0].
std::tuple<Tensor, Tensor> qr(const Tensor& a, int64_t mode, int64_t arch);

}  // namespace ltx::bindings
