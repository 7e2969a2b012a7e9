#pragma once

#include <initializer_list>

#include "bindings/tensor.h"
#include "rowwise/api.h"

#pragma GCC visibility push(hidden)
namespace ltx::bindings {

// An op's argument, and the operand that is to describe it.
struct RowInput {
  const char* name;
  const Tensor* tensor;  // null if the argument was left out
  rowwise::Operand* operand;

  RowInput(const char* name, const Tensor& tensor, rowwise::Operand* operand)
      : name(name), tensor(&tensor), operand(operand) {}
  RowInput(const char* name, const OptionalTensor& tensor, rowwise::Operand* operand)
      : name(name), tensor(tensor ? &*tensor : nullptr), operand(operand) {}
};

// Describes tensors that broadcast to one shape as rows, merging the dimensions that they all let it
// merge. It must outlive the launch: it owns the copies made of inputs with too many dimensions left.
class RowLayout {
 public:
  enum class Width { kLastDimension, kLongest };

  RowLayout(const DeviceScope& device, const Sizes& sizes, Width width,
            std::initializer_list<RowInput> inputs);

  const rowwise::Shape& shape() const { return shape_; }

 private:
  rowwise::Shape shape_;
  std::vector<Tensor> copies_;
};

// Describes an input that broadcasts to `sizes`, which has at most four dimensions, with no merging.
void describe(const DeviceScope& device, const Sizes& sizes, const RowInput& input);

}  // namespace ltx::bindings
#pragma GCC visibility pop
