#pragma once

#include <algorithm>
#include <deque>

#include "bindings/row_layout.h"
#include "rowwise/plan.h"

#pragma GCC visibility push(hidden)
namespace ltx::bindings {

// A backward op's inputs, as the kernels read them: in aligned vectors. What lies otherwise is copied, such
// as the expanded gradient of a `sum()`. It must outlive the launch.
class BackwardInputs {
 public:
  const DeviceScope device;
  const Sizes sizes;
  const Dtype dtype;
  const int lanes;

  BackwardInputs(const char* name, const Tensor& first)
      : device(name, first),
        sizes(sizes_of(first)),
        dtype(dtype_of(name, first)),
        lanes(vector_lanes(dtype)) {
    require(!sizes.empty() && first.numel() > 0 && sizes.back() % lanes == 0, name,
            "must have rows of whole 16-byte vectors");
    require(first.numel() <= rowwise::kMaxBackwardElements, name, "has too many elements");
  }

  // With the first input's dtype and width.
  RowInput alike(const char* name, const OptionalTensor& tensor, rowwise::Operand* operand) {
    require(!tensor || dtype_of(name, *tensor) == dtype, name, "must have the dtype of the first input");
    return of_width(name, tensor, operand, sizes.back(), lanes);
  }

  RowInput of_width(const char* name, const OptionalTensor& tensor, rowwise::Operand* operand, int64_t width,
                    int at_once) {
    if (!tensor) return {name, tensor, operand};
    device.require_here(name, *tensor);
    const Sizes own = sizes_of(*tensor);
    require(!own.empty() && own.back() == width, name, "has the wrong last dimension");
    const Sizes strides = broadcast_strides(name, *tensor, own);
    const int element = size_of(dtype_of(name, *tensor)),
              alignment = std::min(at_once * element, kVectorBytes);
    const bool is_ready = strides.back() == 1 &&
                          reinterpret_cast<uintptr_t>(tensor->const_data_ptr()) % alignment == 0 &&
                          std::all_of(strides.begin(), strides.end() - 1,
                                      [=](int64_t stride) { return stride * element % alignment == 0; });
    return {name, held_.emplace_back(is_ready ? *tensor : contiguous_copy(name, *tensor, own)), operand};
  }

 private:
  std::deque<Tensor> held_;  // a RowInput points into it
};

}  // namespace ltx::bindings
#pragma GCC visibility pop
