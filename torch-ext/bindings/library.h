// Registers ops. Python adds their CPU kernels, fakes and gradients.
//
// A binding file ends with `const Op kOps[] = {LTX_CUDA_OP(function, "(arguments) -> results"), ...}`. Both
// variants compile it, so it keeps its CUDA functions under `#if defined(CUDA_KERNEL)`.
#pragma once

#include <torch/csrc/stable/library.h>

#include <string>

#pragma GCC visibility push(hidden)
namespace ltx::bindings {

// It differs in each build. Defined apart, so that a new build id recompiles no binding.
extern const char kOpNamespace[];

class Op {
 public:
  using Kernel = void (*)(StableIValue*, uint64_t, uint64_t);

  Op(const char* name, const char* signature, const char* dispatch_key, Kernel kernel)
      : schemas_(Library::Kind::FRAGMENT, kOpNamespace, nullptr, __FILE__, __LINE__),
        kernels_(Library::Kind::IMPL, kOpNamespace, dispatch_key, __FILE__, __LINE__) {
    schemas_.def((std::string(name) + signature).c_str());
    if (kernel) kernels_.impl(name, kernel);
  }

 private:
  using Library = torch::stable::detail::StableLibrary;

  Library schemas_, kernels_;
};

}  // namespace ltx::bindings
#pragma GCC visibility pop

// For an op that takes no tensor.
#define LTX_HOST_OP(name, signature) Op(#name, signature, "CompositeExplicitAutograd", TORCH_BOX(&name))

#if defined(CUDA_KERNEL)
#define LTX_CUDA_KERNEL(function) TORCH_BOX(&function)
#else
#define LTX_CUDA_KERNEL(function) nullptr
#endif

#define LTX_CUDA_OP(name, signature) Op(#name, signature, "CUDA", LTX_CUDA_KERNEL(name))

// Two ops from a template over the formats: name_fp8 and name_int8.
#define LTX_EIGHT_BIT_OPS(name, signature)                                     \
  Op(#name "_fp8", signature, "CUDA", LTX_CUDA_KERNEL(name<EightBit::kE4M3>)), \
      Op(#name "_int8", signature, "CUDA", LTX_CUDA_KERNEL(name<EightBit::kInt8>))
