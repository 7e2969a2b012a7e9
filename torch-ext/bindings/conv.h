#pragma once

#include <tuple>

#include "bindings/tensor.h"

namespace ltx::bindings {

Tensor pad_frames(const Tensor& x, const OptionalTensor& bias, const OptionalTensor& residual, int64_t before,
                  int64_t after);
std::tuple<Tensor, Tensor> norm_pad_frames(const Tensor& x, const OptionalTensor& bias,
                                           const OptionalTensor& residual, const OptionalTensor& weight,
                                           const OptionalTensor& scale, const OptionalTensor& shift,
                                           double eps, int64_t before, int64_t after, bool return_sum);
Tensor depth_to_space(const Tensor& x, const OptionalTensor& bias, const OptionalTensor& residual);
Tensor transpose_filters(const Tensor& weight);
Tensor group_norm(const Tensor& x, const OptionalTensor& offset, const OptionalTensor& weight,
                  const OptionalTensor& bias, int64_t groups, double eps, bool silu);

}  // namespace ltx::bindings
