// The kernels' limits, and their plans for any GPU. These need none, so both variants have them.
#include <algorithm>
#include <stdexcept>

#include "attention/int8/api.h"
#include "attention/neighborhood/api.h"
#include "bindings/library.h"
#include "conv/api.h"
#include "gemm/api.h"
#include "qr/api.h"
#include "rowwise/plan.h"

namespace ltx::bindings {
namespace {

constexpr std::pair<const char*, int64_t> kLimits[] = {
    {"attention.hidden_gap", attention::kHiddenGap},
    {"attention.int8_block_n", attention::kInt8BlockN},
    {"attention.max_box_width", attention::kMaxBoxWidth},
    {"attention.max_head_dim", attention::kMaxHeadDim},
    {"attention.neighborhood_head_dim", attention::kNeighborhoodHeadDim},
    {"conv.channel_multiple", conv::kChannelMultiple},
    {"conv.max_channels", conv::kMaxChannels},
    {"conv.max_taps", conv::kMaxTaps},
    {"decode.head_dim_multiple", gemm::kAppendHeadDimMultiple},
    {"decode.max_batch", gemm::kMaxDecodeM},
    {"decode.max_k", gemm::kMaxMK},
    {"gemm.max_gemv_m", gemm::kMaxGemvM},
    {"gemm.max_projections", gemm::kMaxProjections},
    {"rowwise.max_backward_elements", rowwise::kMaxBackwardElements},
    {"rowwise.max_backward_row_bytes", rowwise::kMaxResidentRowBytes},
    {"rowwise.max_piece_elements", rowwise::kMaxPieceElements},
    {"rowwise.max_quantized_width", rowwise::kMaxQuantizedWidth},
    {"rowwise.max_rope_axes", rowwise::kMaxRopeAxes},
    {"rowwise.max_sinusoids", rowwise::kMaxSinusoids},
    {"rowwise.max_stacked_matrices", rowwise::kMaxStackedMatrices},
    {"rowwise.max_table_rows", rowwise::kMaxTableRows},
    {"rowwise.max_wide_rope_width", rowwise::kMaxWideRopeWidth},
    {"rotation_block", kRotationBlock},
    {"vector_bytes", kVectorBytes},
};

int64_t limit(std::string name) {
  for (const auto& [known, value] : kLimits) {
    if (name == known) return value;
  }
  throw std::invalid_argument("name is not that of a limit: " + name);
}

int64_t arch_limit() {
#if defined(CUDA_KERNEL)
  return ltx::arch_limit();
#else
  return 0;
#endif
}

// Returns (kernel, shared bytes, splits).
std::tuple<int64_t, int64_t, int64_t> attention_plan(int64_t batch, int64_t seqlen_q, int64_t seqlen_k,
                                                     int64_t heads, int64_t kv_heads, int64_t head_dim,
                                                     int64_t dtype, int64_t arch, int64_t multiprocessors,
                                                     bool int8) {
  if (std::min({batch, seqlen_q, kv_heads, head_dim}) < 1 || heads < kv_heads) {
    throw std::invalid_argument("sizes must be positive, and heads at least kv_heads");
  }
  attention::Params p;
  p.batch = batch;
  p.seqlen_q = seqlen_q;
  p.seqlen_k = seqlen_k;
  p.heads = heads;
  p.kv_heads = kv_heads;
  p.head_dim = head_dim;
  p.dtype = static_cast<Dtype>(dtype);
  p.q = {nullptr, seqlen_q * heads * head_dim, heads * head_dim, head_dim};
  p.k = p.v = {nullptr, seqlen_k * kv_heads * head_dim, kv_heads * head_dim, head_dim};
  const DeviceFacts device{static_cast<int>(arch), static_cast<int>(multiprocessors)};
  const auto summary = [](const auto& plan) {
    return std::tuple<int64_t, int64_t, int64_t>(static_cast<int>(plan.kernel), plan.shared_bytes,
                                                 plan.splits);
  };
  return int8 ? summary(attention::make_int8_plan(p, device)) : summary(attention::make_plan(p, device));
}

// Returns (kernel, shared bytes, the M of a work unit).
std::tuple<int64_t, int64_t, int64_t> linear_plan(int64_t m, int64_t n, int64_t k, int64_t dtype,
                                                  int64_t arch, int64_t multiprocessors, bool int8) {
  if (multiprocessors < 2) throw std::invalid_argument("multiprocessors must be at least two");
  gemm::Int8Params p;
  p.m = m;
  p.k = k >> int8;
  p.dtype = static_cast<Dtype>(dtype);
  p.x.stride = p.projections[0].weight.stride = p.k;
  p.projections[0].n = n;
  const DeviceFacts device{static_cast<int>(arch), static_cast<int>(multiprocessors)};
  const gemm::Plan plan =
      int8 ? gemm::make_plan(p, device) : gemm::make_plan(gemm::DecodeParams{gemm::Params{p}}, device);
  return {static_cast<int64_t>(plan.kernel), plan.shared_bytes, (plan.cooperative ? 2 : 1) * plan.tile_m};
}

// Returns the tall panels, the method for the others, the shared bytes, and the floats of workspace for each
// matrix, the packed factors aside. `q_columns` is zero for no Q.
std::tuple<int64_t, int64_t, int64_t, int64_t> qr_plan(int64_t batch, int64_t rows, int64_t columns,
                                                       int64_t q_columns, int64_t arch,
                                                       int64_t multiprocessors) {
  const auto [least, most] = std::minmax({batch, rows, columns, multiprocessors});
  if (least < 1 || most > qr::kMaxSide) {
    throw std::invalid_argument("sizes must be positive, and fit in 31 bits");
  }
  qr::Params p;
  p.batch = batch;
  p.a.rows = rows, p.a.columns = columns, p.q.columns = q_columns;
  const qr::Plan plan = qr::make_plan(p, {static_cast<int>(arch), static_cast<int>(multiprocessors)});
  return {plan.tall_panels, static_cast<int64_t>(plan.method), plan.shared_bytes,
          int64_t{plan.triangle_rows} * plan.triangle_columns + plan.scratch_columns};
}

const Op kOps[] = {
    LTX_HOST_OP(limit, "(str name) -> int"),
    LTX_HOST_OP(arch_limit, "() -> int"),
    LTX_HOST_OP(attention_plan,
                "(int batch, int seqlen_q, int seqlen_k, int heads, int kv_heads, int head_dim, int dtype, "
                "int arch, int multiprocessors, bool int8=False) -> (int, int, int)"),
    LTX_HOST_OP(linear_plan,
                "(int m, int n, int k, int dtype, int arch, int multiprocessors, bool int8=False) "
                "-> (int, int, int)"),
    LTX_HOST_OP(qr_plan,
                "(int batch, int rows, int columns, int q_columns, int arch, int multiprocessors) "
                "-> (int, int, int, int)"),
};

}  // namespace
}  // namespace ltx::bindings
