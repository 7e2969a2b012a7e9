#include <algorithm>
#include <stdexcept>

#include "attention/api.h"
#include "bindings/attention.h"
#include "bindings/gemm.h"
#include "gemm/api.h"

namespace ltx::bindings {

std::tuple<int64_t, int64_t, int64_t> attention_plan(int64_t batch, int64_t queries, int64_t keys,
                                                     int64_t heads, int64_t kv_heads, int64_t head_dim,
                                                     int64_t dtype, int64_t arch, int64_t multiprocessors) {
  if (std::min({batch, queries, kv_heads, head_dim}) < 1 || heads < kv_heads) {
    throw std::invalid_argument("sizes must be positive, and heads at least kv_heads");
  }
  attention::Params p;
  p.batch = batch;
  p.seqlen_q = queries;
  p.seqlen_k = keys;
  p.heads = heads;
  p.kv_heads = kv_heads;
  p.head_dim = head_dim;
  p.dtype = static_cast<Dtype>(dtype);
  p.q = {nullptr, queries * heads * head_dim, heads * head_dim, head_dim};
  p.k = p.v = {nullptr, keys * kv_heads * head_dim, kv_heads * head_dim, head_dim};
  const attention::Plan plan =
      attention::make_plan(p, {static_cast<int>(arch), static_cast<int>(multiprocessors)});
  return {static_cast<int64_t>(plan.kernel), plan.shared_bytes, plan.splits};
}

std::tuple<int64_t, int64_t, int64_t> linear_plan(int64_t tokens, int64_t features, int64_t depth,
                                                  int64_t dtype, int64_t arch, int64_t multiprocessors) {
  if (multiprocessors < 2) throw std::invalid_argument("multiprocessors must be at least two");
  gemm::Params p;
  p.m = tokens;
  p.k = depth;
  p.dtype = static_cast<Dtype>(dtype);
  p.x.stride = p.projections[0].weight.stride = depth;
  p.projections[0].n = features;
  const gemm::Plan plan = gemm::make_plan(p, {static_cast<int>(arch), static_cast<int>(multiprocessors)});
  return {static_cast<int64_t>(plan.kernel), plan.shared_bytes, (plan.cooperative ? 2 : 1) * plan.tile_m};
}

}  // namespace ltx::bindings
