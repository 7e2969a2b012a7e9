#include "bindings/tensor.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <stdexcept>

// Weak, so that the CUDA variant also loads under a PyTorch built without CUDA.
extern "C" __attribute__((weak)) AOTITorchError aoti_torch_get_current_cuda_stream(int32_t, void**);

namespace ltx::bindings {
namespace {

int32_t cuda_index(const char* argument, const Tensor& tensor) {
  require(tensor.is_cuda(), argument, "must be on the same CUDA device as the other inputs");
  return tensor.get_device_index();
}

int32_t torch_dtype(Dtype dtype) {
  switch (dtype) {
    case Dtype::kFloat16: return aoti_torch_dtype_float16();
    case Dtype::kBFloat16: return aoti_torch_dtype_bfloat16();
    default: return aoti_torch_dtype_float32();
  }
}

}  // namespace

void fail(const char* argument, const std::string& problem) {
  // By its last word, Python knows the error.
  throw std::invalid_argument(std::string(argument) + " " + problem + " (ltx-kernels)");
}

void check(const char* op, Status status) {
  if (!status.ok()) throw std::runtime_error(std::string("ltx-kernels: ") + op + ": " + status.error);
}

Dtype dtype_of(const char* argument, const Tensor& tensor) {
  using torch::headeronly::ScalarType;
  switch (tensor.scalar_type()) {
    case ScalarType::Half: return Dtype::kFloat16;
    case ScalarType::BFloat16: return Dtype::kBFloat16;
    case ScalarType::Float: return Dtype::kFloat32;
    default: fail(argument, "must be float16, bfloat16 or float32");
  }
}

Sizes sizes_of(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  return Sizes(sizes.begin(), sizes.end());
}

Sizes broadcast_strides(const char* argument, const Tensor& tensor, const Sizes& sizes) {
  const auto own_sizes = tensor.sizes();
  const auto own_strides = tensor.strides();
  require(own_sizes.size() <= sizes.size(), argument, "has too many dimensions");
  const size_t missing = sizes.size() - own_sizes.size();
  Sizes strides(sizes.size(), 0);
  for (size_t dim = 0; dim < own_sizes.size(); ++dim) {
    if (own_sizes[dim] == 1) continue;
    require(own_sizes[dim] == sizes[missing + dim], argument, "has a shape that does not broadcast");
    strides[missing + dim] = own_strides[dim];
  }
  return strides;
}

Tensor allocate(const Tensor& like, const Sizes& sizes, std::optional<Dtype> dtype) {
  Sizes strides(sizes.size());
  int64_t elements = 1;
  for (size_t dim = sizes.size(); dim-- > 0;) {
    strides[dim] = elements;
    elements *= std::max<int64_t>(sizes[dim], 1);
  }
  const Dtype type = dtype ? *dtype : dtype_of("the input", like);
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), torch_dtype(type),
                               aoti_torch_device_type_cuda(), like.get_device_index(), &handle) != 0) {
    // By these first words, our Python and batch-size finders know the error.
    throw std::runtime_error("CUDA out of memory. ltx-kernels could not allocate " +
                             std::to_string(elements * size_of(type)) + " bytes");
  }
  return Tensor(handle);
}

Tensor allocate(const Tensor& like, Sizes sizes, EightBit format) {
  sizes.back() /= 2;
  StableIValue stack[] = {torch::stable::detail::from(allocate(like, sizes, Dtype::kFloat16)),
                          torch::stable::detail::from(scalar_type_of(format))};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::view", "dtype", stack, TORCH_ABI_VERSION));
  return torch::stable::detail::to<Tensor>(stack[0]);
}

Tensor contiguous_copy(const char* argument, const Tensor& tensor, const Sizes& sizes) {
  Tensor copy = allocate(tensor, sizes, dtype_of(argument, tensor));
  return torch::stable::copy_(copy, tensor);
}

DeviceScope::DeviceScope(const char* argument, const Tensor& tensor)
    : index_(cuda_index(argument, tensor)), guard_(index_) {}

void DeviceScope::require_here(const char* argument, const Tensor& tensor) const {
  require(cuda_index(argument, tensor) == index_, argument,
          "must be on the same CUDA device as the other inputs");
}

DeviceFacts DeviceScope::facts(int64_t arch) const {
  DeviceFacts facts;
  check("device facts", get_device_facts(&facts));
  if (arch != 0 && arch < facts.arch) facts.arch = arch;
  return facts;
}

Stream DeviceScope::stream() const {
  Stream stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(index_, &stream));
  return stream;
}

const int32_t* lengths_of(const DeviceScope& device, const Tensor& lengths, int64_t batch) {
  device.require_here("kv_lengths", lengths);
  require(lengths.scalar_type() == torch::headeronly::ScalarType::Int && sizes_of(lengths) == Sizes{batch},
          "kv_lengths", "must be int32 [B]");
  return static_cast<const int32_t*>(lengths.const_data_ptr());
}

RowScales row_scales_of(const DeviceScope& device, const char* argument, const Tensor& scales, int64_t rows) {
  device.require_here(argument, scales);
  require(scales.numel() == rows && scales.is_contiguous(), argument,
          "must be contiguous, with one for each row");
  return {scales.const_data_ptr(), dtype_of(argument, scales)};
}

}  // namespace ltx::bindings
