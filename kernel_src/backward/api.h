// Launchers of the row ops' gradients. Rows are whole 16-byte vectors, every input is vectorizable, and
// `rowwise::is_narrow` can count the vectors. Outputs are contiguous.
#pragma once

#include "host/device_facts.h"
#include "rowwise/api.h"

namespace ltx::backward {

using rowwise::Operand;
using rowwise::Shape;

// What each row adds to the gradient of a parameter. A table has its parameter's term, and a bias the
// shift's.
enum Term { kWeight, kScale, kShift, kGate, kTerms };

// A term added up over each of `groups` equal runs of rows.
struct Sum {
  Term term = kWeight;
  int64_t groups = 1;
  void* out = nullptr;
  Dtype dtype = Dtype::kFloat32;
};

struct Sums {
  Sum items[2 * kTerms];
  int count = 0;

  const Sum* begin() const { return items; }
  const Sum* end() const { return items + count; }
};

// The gradients of
//   sum = residual + (gate + gate_table) * update
//   out = norm(sum) * weight * (1 + scale + scale_table) + shift
// Without `grad` there is no norm. The weight has any dtype, and the other inputs share one.
struct NormParams {
  Shape shape;
  Operand grad, grad_sum;  // of the two results
  Operand sum, weight, scale, scale_table;
  Operand update, gate, gate_table;  // the update is only needed for the gate's term
  void* grad_residual = nullptr;     // with a norm
  void* grad_update = nullptr;       // with a gate
  void* grad_scale = nullptr;        // these two for parameters with a row for every row
  void* grad_gate = nullptr;
  float eps = 0.0f;
  bool centered = false;

  constexpr Dtype dtype() const { return grad ? grad.dtype : grad_sum.dtype; }
};

// Which terms a kernel has registers for.
enum class Form { kWeighted, kAffine, kModulated, kGated, kGateAlone };

constexpr bool has_term(Form form, Term term) {
  switch (form) {
    case Form::kWeighted: return term == kWeight;
    case Form::kAffine: return term == kWeight || term == kShift;
    case Form::kModulated: return term != kGate;
    case Form::kGated: return term != kWeight;
    default: return term == kGate;
  }
}

// That are sure to fit on a multiprocessor: 96 registers each for one term, 128 for more.
constexpr int resident_threads(Form form) {
  return form == Form::kWeighted || form == Form::kGateAlone ? 640 : 512;
}

constexpr int kSharedBlockThreads = 256;  // the most in a block of several rows

// Each group of rows is dealt to `chunks` blocks, which keep their sums in registers and leave them in the
// workspace. So the order of a sum depends on the shape and the number of multiprocessors alone.
struct NormPlan {
  Form form;
  int threads_per_row;
  int rows_per_block;
  int64_t groups;
  int64_t chunks;
  int64_t term_offsets[kTerms];  // in the workspace; negative if no sum wants the term
  int64_t workspace_floats;
  Status status;
};

// Of any two sums' groups, one divides the other.
NormPlan plan_norm(const NormParams& params, const Sums& sums, const DeviceFacts& device);

Status norm(const NormParams& params, const Sums& sums, const NormPlan& plan, float* workspace,
            Stream stream);

// Adds up what the blocks of `norm` left in the workspace.
Status finish_sums(const Sums& sums, const NormPlan& plan, int64_t width, const float* workspace,
                   Stream stream);

// The gradients of activation(x) * factor, where the factor is optional. All have one dtype.
struct ActivationParams {
  Shape shape;
  Operand grad, x, factor;
  void* grad_x = nullptr;
  void* grad_factor = nullptr;
  int64_t out_width = 0;  // from one row of a gradient to the next, so that the two can be halves of one
  rowwise::Activation activation = rowwise::Activation::kGelu;
};

Status activation(const ActivationParams& params, Stream stream);

// The transpose of `rowwise::rope` without its norm: the inputs are the results' gradients. Both tables
// have their dtype, or fp32.
Status rope(const rowwise::RopeParams& params, Stream stream);

}  // namespace ltx::backward
