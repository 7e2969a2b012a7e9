// Makes the bindings take CPU tensors for CUDA ones, and fills what they allocate with NaNs.
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

extern "C" {

// clang-format off
int32_t __wrap_aoti_torch_device_type_cuda() { return aoti_torch_device_type_cpu(); }
AOTITorchError __wrap_aoti_torch_create_device_guard(int32_t, DeviceGuardHandle* guard) { return *guard = {}, 0; }
AOTITorchError __wrap_aoti_torch_get_current_cuda_stream(int32_t, void** stream) { return *stream = {}, 0; }
// clang-format on

decltype(aoti_torch_library_init_impl) __real_aoti_torch_library_init_impl;
decltype(aoti_torch_empty_strided) __real_aoti_torch_empty_strided;

AOTITorchError __wrap_aoti_torch_library_init_impl(const char* name, const char* key, const char* file,
                                                   uint32_t line, TorchLibraryHandle* library) {
  return __real_aoti_torch_library_init_impl(name, strcmp(key, "CUDA") ? key : "CPU", file, line, library);
}

AOTITorchError __wrap_aoti_torch_empty_strided(int64_t dims, const int64_t* sizes, const int64_t* strides,
                                               int32_t dtype, int32_t device, int32_t index,
                                               AtenTensorHandle* tensor) {
  if (auto error = __real_aoti_torch_empty_strided(dims, sizes, strides, dtype, device, index, tensor)) {
    return error;
  }
  void* data = nullptr;
  int64_t bytes = 0;
  aoti_torch_get_data_ptr(*tensor, &data);
  aoti_torch_get_storage_size(*tensor, &bytes);
  std::fill_n(static_cast<char*>(data), bytes, 0xff);
  return 0;
}
}
