#pragma once

namespace ltx {

enum class Dtype : int { kFloat16, kBFloat16, kFloat32 };

// The formats of quantised rows. A row is its values times one scale, which takes the largest to the limit.
// An INT8 row is first rotated, in blocks of kRotationBlock columns: see device/int8.cuh.
enum class EightBit { kE4M3, kInt8 };

constexpr int kRotationBlock = 64;

// What divides the width of such a row.
constexpr int width_multiple(EightBit format) {
  return format == EightBit::kInt8 ? kRotationBlock : 16;
}

constexpr int kVectorBytes = 16;

constexpr int size_of(Dtype dtype) {
  return dtype == Dtype::kFloat32 ? 4 : 2;
}

// One for each row of a matrix, contiguous.
struct RowScales {
  const void* data = nullptr;
  Dtype dtype = Dtype::kFloat32;
};

// Elements in one 16-byte access.
constexpr int vector_lanes(Dtype dtype) {
  return kVectorBytes / size_of(dtype);
}

}  // namespace ltx
