// Cross-entropy of each row, forward and backward.
#include "bindings/library.h"
#include "bindings/tensor.h"
#include "rowwise/api.h"

namespace ltx::bindings {
namespace {

#if defined(CUDA_KERNEL)
class LossCall {
 public:
  LossCall(const Tensor& logits, const Tensor& labels, int64_t ignore_index) : device_("logits", logits) {
    require(logits.dim() == 2 && logits.is_contiguous() && logits.size(0) <= INT32_MAX &&
                logits.size(1) > 0 && logits.size(1) <= rowwise::kMaxClasses,
            "logits", "must be contiguous [rows, classes], with 1 to ", rowwise::kMaxClasses, " classes");
    device_.require_here("labels", labels);
    require(labels.scalar_type() == torch::headeronly::ScalarType::Long && labels.is_contiguous() &&
                sizes_of(labels) == Sizes{logits.size(0)},
            "labels", "must be contiguous int64 [rows]");
    p.logits = logits.const_data_ptr();
    p.labels = static_cast<const int64_t*>(labels.const_data_ptr());
    p.ignore_index = ignore_index;
    p.rows = logits.size(0), p.classes = logits.size(1);
    p.dtype = dtype_of("logits", logits);
  }

  float* per_row(const char* name, const Tensor& values) const {
    require(row_scales_of(device_, name, values, p.rows).dtype == Dtype::kFloat32, name, "must be float32");
    return floats_of(values);
  }

  void run() const {
    if (p.rows > 0) check("cross_entropy", rowwise::cross_entropy(p, device_.stream()));
  }

  rowwise::CrossEntropyParams p;

 private:
  const DeviceScope device_;
};

// Returns the losses and the log-sum-exps.
TensorPair cross_entropy(const Tensor& logits, const Tensor& labels, int64_t ignore_index) {
  LossCall call(logits, labels, ignore_index);
  const Tensor losses = allocate(logits, {call.p.rows}, Dtype::kFloat32),
               lse = allocate(logits, {call.p.rows}, Dtype::kFloat32);
  call.p.losses = floats_of(losses), call.p.lse = floats_of(lse);
  call.run();
  return {losses, lse};
}

Tensor cross_entropy_backward(const Tensor& grad, const Tensor& logits, const Tensor& labels,
                              const Tensor& lse, int64_t ignore_index) {
  LossCall call(logits, labels, ignore_index);
  call.p.losses = call.per_row("grad", grad), call.p.lse = call.per_row("lse", lse);
  Tensor out = allocate(logits, sizes_of(logits));
  call.p.grad_logits = out.mutable_data_ptr();
  call.run();
  return out;
}
#endif

const Op kOps[] = {
    LTX_CUDA_OP(cross_entropy, "(Tensor logits, Tensor labels, int ignore_index) -> (Tensor, Tensor)"),
    LTX_CUDA_OP(cross_entropy_backward,
                "(Tensor grad, Tensor logits, Tensor labels, Tensor lse, int ignore_index) -> Tensor"),
};

}  // namespace
}  // namespace ltx::bindings
