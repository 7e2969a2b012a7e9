// Puts the ops in the namespace BUILD_ID at link time. Any edit changes the id, so objects are compiled
// with PLACEHOLDER instead, and `ld --wrap` sends their registrations through here.
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <cstring>

static const char* resolve(const char* name) {
  return std::strcmp(name, PLACEHOLDER) == 0 ? BUILD_ID : name;
}

extern "C" {

decltype(aoti_torch_library_init_def) __real_aoti_torch_library_init_def;
decltype(aoti_torch_library_init_fragment) __real_aoti_torch_library_init_fragment;
decltype(aoti_torch_library_init_impl) __real_aoti_torch_library_init_impl;

AOTITorchError __wrap_aoti_torch_library_init_def(const char* name, const char* file, uint32_t line,
                                                  TorchLibraryHandle* library) {
  return __real_aoti_torch_library_init_def(resolve(name), file, line, library);
}

AOTITorchError __wrap_aoti_torch_library_init_fragment(const char* name, const char* file, uint32_t line,
                                                       TorchLibraryHandle* library) {
  return __real_aoti_torch_library_init_fragment(resolve(name), file, line, library);
}

AOTITorchError __wrap_aoti_torch_library_init_impl(const char* name, const char* key, const char* file,
                                                   uint32_t line, TorchLibraryHandle* library) {
  return __real_aoti_torch_library_init_impl(resolve(name), key, file, line, library);
}

}  // extern "C"
