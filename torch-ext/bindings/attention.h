#pragma once

#include <tuple>

#include "bindings/tensor.h"

namespace ltx::bindings {

// Returns the output, and the log-sum-exp or an empty tensor. A window of zero is none. An arch other
// than zero runs the kernels that an older card would.
std::tuple<Tensor, Tensor> attention(const Tensor& q, const Tensor& k, const Tensor& v,
                                     const OptionalTensor& mask, const OptionalTensor& kv_lengths,
                                     double scale, bool causal, int64_t window, bool return_lse,
                                     int64_t arch);

// Returns [B, S, H * D] values in e4m3, and a scale for each token.
std::tuple<Tensor, Tensor> attention_fp8(const Tensor& q, const Tensor& k, const Tensor& v,
                                         const OptionalTensor& mask, double scale, bool causal);

// For tests with no GPU; it is in both variants. Returns (kernel, shared bytes, splits).
std::tuple<int64_t, int64_t, int64_t> attention_plan(int64_t batch, int64_t queries, int64_t keys,
                                                     int64_t heads, int64_t kv_heads, int64_t head_dim,
                                                     int64_t dtype, int64_t arch, int64_t multiprocessors);

}  // namespace ltx::bindings
