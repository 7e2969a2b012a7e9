// What every binding needs from a tensor. The checks here keep a kernel inside its memory whoever
// calls the op; the Python layer has checked users' arguments before.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "host/device_facts.h"
#include "host/dtype.h"
#include "host/status.h"

// Hidden, like the stable ABI's types that these hold. The Hub builder does not hide symbols by default.
#pragma GCC visibility push(hidden)
namespace ltx::bindings {

using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using TensorPair = std::tuple<Tensor, Tensor>;
using Sizes = std::vector<int64_t>;

[[noreturn]] void fail(const char* argument, const std::string& problem);

inline std::string text_of(const char* words) {
  return words;
}

inline std::string text_of(int64_t number) {
  return std::to_string(number);
}

// The problem is words and numbers, which are put together only on failure.
template <class... Parts>
void require(bool condition, const char* argument, Parts... problem) {
  if (!condition) fail(argument, (text_of(problem) + ...));
}

inline void require_dtype_of(const Tensor& first, const char* argument, const Tensor& tensor) {
  require(tensor.scalar_type() == first.scalar_type(), argument, "must have the dtype of the first input");
}

inline TensorPair both(const std::pair<Tensor, OptionalTensor>& results) {
  return {results.first, *results.second};
}

void check(const char* op, Status status);

Dtype dtype_of(const char* argument, const Tensor& tensor);

Sizes sizes_of(const Tensor& tensor);

// Contiguous, from an address that is aligned to a vector.
inline bool is_dense(const Tensor& tensor) {
  return tensor.is_contiguous() && reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % kVectorBytes == 0;
}

// The strides of `tensor` expanded to `sizes`. A dimension of one element gets stride zero.
Sizes broadcast_strides(const char* argument, const Tensor& tensor, const Sizes& sizes);

// A contiguous tensor on the device of `like`, and of its dtype unless one is given.
Tensor allocate(const Tensor& like, const Sizes& sizes, std::optional<Dtype> dtype = std::nullopt);

// The data of an fp32 tensor that `allocate` made.
inline float* floats_of(const Tensor& tensor) {
  return static_cast<float*>(tensor.mutable_data_ptr());
}

constexpr torch::headeronly::ScalarType scalar_type_of(EightBit format) {
  using torch::headeronly::ScalarType;
  return format == EightBit::kInt8 ? ScalarType::Char : ScalarType::Float8_e4m3fn;
}

// The last size is even.
Tensor allocate(const Tensor& like, Sizes sizes, EightBit format);

// `tensor` broadcast to `sizes`, in new memory.
Tensor contiguous_copy(const char* argument, const Tensor& tensor, const Sizes& sizes);

// Makes the device of an op's first input current, and knows the caller's stream on it.
class DeviceScope {
 public:
  DeviceScope(const char* argument, const Tensor& tensor);

  void require_here(const char* argument, const Tensor& tensor) const;
  // As those of an older card if `arch` is not zero.
  DeviceFacts facts(int64_t arch) const;
  Stream stream() const;

 private:
  int32_t index_;
  torch::stable::accelerator::DeviceGuard guard_;
};

// The data of the argument `kv_lengths`.
const int32_t* lengths_of(const DeviceScope& device, const Tensor& lengths, int64_t batch);

RowScales row_scales_of(const DeviceScope& device, const char* argument, const Tensor& scales, int64_t rows);

}  // namespace ltx::bindings
#pragma GCC visibility pop
