#pragma once

namespace ltx {

// A cudaStream_t, opaque so that bindings and plans need no CUDA header.
using Stream = void*;

constexpr const char* kMissingArch = "this build has no code for this GPU's architecture";

struct [[nodiscard]] Status {
  const char* error = nullptr;  // static storage

  bool ok() const { return error == nullptr; }
};

}  // namespace ltx
