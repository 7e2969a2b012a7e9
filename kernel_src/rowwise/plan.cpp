#include "rowwise/plan.h"

#include <algorithm>

#include "host/integer.h"

namespace ltx::rowwise {
namespace {

constexpr int kBlockThreads = 128;
constexpr int kScalarsPerThread = 16;
constexpr int kPrefetchBytes = 4 << 20;    // about what Hopper's memory delivers in one latency
constexpr int kMinGroupedBytes = 8 << 20;  // with less, groups would leave SMs idle

// Threads that can sum a row: a power of two within a warp, or whole warps.
int summing_threads(int64_t wanted) {
  if (wanted <= 32) return 1 << ceil_log2(wanted);
  return static_cast<int>(std::min<int64_t>(round_up(wanted, 32), kMaxBlockThreads));
}

Plan fill_block(Path path, int threads_per_row) {
  return {path, threads_per_row, std::max(1, kBlockThreads / threads_per_row)};
}

bool has_dtype(const Operand& operand, Dtype dtype) {
  return !operand || operand.dtype == dtype;
}

bool shares_modulation(const NormParams& p) {
  constexpr int kInner = kRowDims - 1;
  return p.scale && !p.residual && !p.weight && p.scale.row_strides[kInner] == 0 &&
         p.shift.row_strides[kInner] == 0 && p.shape.sizes[kInner] >= 8 * kGroupRows;
}

// Of a row. A rotation takes a block of columns from neighbouring threads.
int least_threads(const QuantizedRows& out) {
  return out.format == EightBit::kInt8 ? kRotationBlock / vector_lanes(Dtype::kFloat16) : 1;
}

NormVariant choose_variant(const NormBackwardParams& p, const Reductions& reductions) {
  if (p.gate) return p.grad ? NormVariant::kGated : NormVariant::kGateAlone;
  if (p.scale) return NormVariant::kModulated;
  const bool has_bias = std::any_of(reductions.begin(), reductions.end(),
                                    [](const Reduction& each) { return each.param == kShift; });
  return has_bias ? NormVariant::kAffine : NormVariant::kWeighted;
}

}  // namespace

bool is_vectorizable(const Operand& operand, int lanes) {
  if (!operand) return true;
  const int64_t element = size_of(operand.dtype);
  const int64_t alignment = std::min<int64_t>(lanes * element, kVectorBytes);
  const auto is_aligned = [=](int64_t stride) { return stride % alignment == 0; };
  return operand.column_stride == element && reinterpret_cast<uintptr_t>(operand.data) % alignment == 0 &&
         std::all_of(operand.row_strides, operand.row_strides + kRowDims, is_aligned);
}

bool fits_32_bits(int64_t items) {
  return items <= INT32_MAX - kPrefetchBytes;  // with headroom for the rows past the end
}

bool fits_32_bits(const Operand& operand) {
  return *std::max_element(operand.row_strides, operand.row_strides + kRowDims) <= UINT32_MAX;
}

Plan plan_norm(const NormParams& p) {
  const int lanes = vector_lanes(p.x.dtype);
  bool vectorizable = p.shape.width % lanes == 0;
  bool resident = fits_32_bits(p.shape.rows());
  for (const Operand* input : {&p.x, &p.residual, &p.gate, &p.gate_table, &p.weight, &p.bias, &p.scale,
                               &p.scale_table, &p.shift, &p.shift_table}) {
    vectorizable &= is_vectorizable(*input, lanes);
    resident &= has_dtype(*input, p.x.dtype) && fits_32_bits(*input);
  }
  if (!vectorizable) {
    return fill_block(Path::kScalar, summing_threads(ceil_div(p.shape.width, kScalarsPerThread)));
  }
  const int64_t threads = ceil_div(p.shape.width, lanes * kResidentVectors);
  const int64_t row_bytes = p.shape.width * size_of(p.x.dtype);
  resident &= row_bytes <= kMaxResidentRowBytes;
  Plan plan = fill_block(resident ? Path::kResident : Path::kVector, summing_threads(threads));
  plan.prefetch_distance = kPrefetchBytes / row_bytes;
  if (resident && threads >= 32 && shares_modulation(p) && p.shape.rows() * row_bytes >= kMinGroupedBytes) {
    plan.path = Path::kGrouped;
  }
  return plan;
}

bool can_quantize_in_norm(const QuantizedNormParams& p) {
  const bool has_form =
      !p.bias && !p.gate && (p.scale ? !p.residual && !p.scale_table == !p.shift_table : !p.centered);
  const Plan plan = plan_norm(p);
  return has_form && p.x.dtype != Dtype::kFloat32 && plan.threads_per_row >= least_threads(p.quantized) &&
         (plan.path == Path::kResident || plan.path == Path::kGrouped);
}

Plan plan_quantize(const QuantizeParams& p) {
  const int lanes = vector_lanes(p.x.dtype);
  const int64_t threads =
      std::max<int64_t>(ceil_div(p.shape.width, lanes * kQuantizeVectors), least_threads(p.out));
  const bool resident = p.x.dtype != Dtype::kFloat32 && p.shape.width % lanes == 0 &&
                        threads <= kMaxBlockThreads && is_vectorizable(p.x, lanes) && fits_32_bits(p.x) &&
                        fits_32_bits(p.shape.rows());
  return fill_block(resident ? Path::kResident : Path::kScalar, summing_threads(threads));
}

Plan plan_rope(const RopeParams& p) {
  const Dtype dtype = p.q.x.dtype;
  const int lanes = vector_lanes(dtype);
  const int table_lanes = p.pairing == Pairing::kAdjacentCompact ? lanes / 2 : lanes;
  const int64_t threads = ceil_div(p.head_dim, 2 * lanes);

  bool resident = p.head_dim % (p.pairing == Pairing::kHalves ? 2 * lanes : lanes) == 0 &&
                  threads <= kMaxResidentThreads &&
                  fits_32_bits(p.batch * p.tokens * (p.q.heads + p.k.heads)) && fits_32_bits(p.cos) &&
                  fits_32_bits(p.sin) && p.cos.dtype == p.sin.dtype &&
                  (p.cos.dtype == dtype || p.cos.dtype == Dtype::kFloat32) &&
                  is_vectorizable(p.cos, table_lanes) && is_vectorizable(p.sin, table_lanes);
  resident &= heads_per_thread(p.pairing, p.normalized) == 1 || p.q.heads == p.k.heads;
  for (const Operand* input : {&p.q.x, &p.q.weight, &p.k.x, &p.k.weight}) {
    resident &= is_vectorizable(*input, lanes) && has_dtype(*input, dtype) && fits_32_bits(*input);
  }
  if (!resident) {
    return fill_block(Path::kScalar, summing_threads(ceil_div(p.head_dim, kScalarsPerThread)));
  }
  return fill_block(Path::kResident, p.normalized ? summing_threads(threads) : static_cast<int>(threads));
}

NormBackwardPlan plan_norm_backward(const NormBackwardParams& p, const Reductions& reductions,
                                    const DeviceFacts& device) {
  NormBackwardPlan plan{};
  plan.variant = choose_variant(p, reductions);

  // A row takes the threads that it had in the forward pass, and so gets the same statistics.
  NormParams forward;
  forward.shape = p.shape;
  forward.x.dtype = p.dtype();
  const Plan forward_plan = plan_norm(forward);
  if (forward_plan.path != Path::kResident) plan.status = {"these rows do not fit in registers"};
  plan.threads_per_row = forward_plan.threads_per_row;
  plan.rows_per_block = std::max(1, kSharedBlockThreads / plan.threads_per_row);

  plan.groups = 1;
  for (const Reduction& each : reductions) plan.groups = std::max(plan.groups, each.groups);
  // One wave. More blocks would only leave more partial sums.
  const int block_threads = plan.threads_per_row * plan.rows_per_block;
  const int64_t wave = device.multiprocessors * (resident_threads(plan.variant) / block_threads);
  const int64_t steps = ceil_div(p.shape.rows() / plan.groups, plan.rows_per_block);
  plan.chunks = std::clamp<int64_t>(wave / plan.groups, 1, steps);

  std::fill_n(plan.grad_offsets, kParamGrads, -1);
  for (const Reduction& each : reductions) {
    if (!has_grad(plan.variant, each.param)) plan.status = {"no kernel has all of these gradients"};
    if (plan.grad_offsets[each.param] >= 0) continue;
    plan.grad_offsets[each.param] = plan.workspace_floats;
    plan.workspace_floats += plan.groups * plan.chunks * p.shape.width;
  }
  return plan;
}

}  // namespace ltx::rowwise
