#include "rowwise/plan.h"

#include <algorithm>

#include "backward/api.h"
#include "host/integer.h"

namespace ltx::backward {
namespace {

Form choose_form(const NormParams& p, const Sums& sums) {
  if (p.gate) return p.grad ? Form::kGated : Form::kGateAlone;
  if (p.scale) return Form::kModulated;
  const bool has_bias =
      std::any_of(sums.begin(), sums.end(), [](const Sum& sum) { return sum.term == kShift; });
  return has_bias ? Form::kAffine : Form::kWeighted;
}

}  // namespace

NormPlan plan_norm(const NormParams& p, const Sums& sums, const DeviceFacts& device) {
  NormPlan plan{};
  plan.form = choose_form(p, sums);

  // A row takes the threads that it had in the forward pass, and so gets the same statistics.
  rowwise::NormParams forward;
  forward.shape = p.shape;
  forward.x.dtype = p.dtype();
  const rowwise::Plan forward_plan = rowwise::plan_norm(forward);
  if (forward_plan.path != rowwise::Path::kResident) plan.status = {"these rows do not fit in registers"};
  plan.threads_per_row = forward_plan.threads_per_row;
  plan.rows_per_block = std::max(1, kSharedBlockThreads / plan.threads_per_row);

  plan.groups = 1;
  for (const Sum& sum : sums) plan.groups = std::max(plan.groups, sum.groups);
  // One wave. More blocks would only leave more partial sums.
  const int block_threads = plan.threads_per_row * plan.rows_per_block;
  const int64_t wave = device.multiprocessors * (resident_threads(plan.form) / block_threads);
  const int64_t steps = ceil_div(p.shape.rows() / plan.groups, plan.rows_per_block);
  plan.chunks = std::clamp<int64_t>(wave / plan.groups, 1, steps);

  std::fill_n(plan.term_offsets, kTerms, -1);
  for (const Sum& sum : sums) {
    if (!has_term(plan.form, sum.term)) plan.status = {"no kernel has all of these gradients"};
    if (plan.term_offsets[sum.term] >= 0) continue;
    plan.term_offsets[sum.term] = plan.workspace_floats;
    plan.workspace_floats += plan.groups * plan.chunks * p.shape.width;
  }
  return plan;
}

}  // namespace ltx::backward
