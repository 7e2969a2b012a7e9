#pragma once

namespace ltx {

enum class Dtype : int { kFloat16, kBFloat16, kFloat32 };

constexpr int kVectorBytes = 16;

constexpr int size_of(Dtype dtype) {
  return dtype == Dtype::kFloat32 ? 4 : 2;
}

// Elements in one 16-byte access.
constexpr int vector_lanes(Dtype dtype) {
  return kVectorBytes / size_of(dtype);
}

}  // namespace ltx
