// Writes a copy, an upper triangle or the identity.
#include <algorithm>

#include "device/integer.cuh"
#include "host/launch.cuh"
#include "ptx/pdl.cuh"
#include "qr/launchers.h"

namespace ltx::qr {
namespace {

constexpr int kFillThreads = 256, kElementsPerThread = 4;
constexpr int64_t kMaxFillBlocks = 1 << 20;

// `to` is contiguous. A row of `from` past its last is below the triangle, and is not read.
__global__ __launch_bounds__(kFillThreads) void fill_kernel(float* to, Fill what, const Matrices from,
                                                            Divisor<uint64_t> rows, Divisor<uint64_t> columns,
                                                            uint64_t elements) {
  constexpr uint64_t kPerBlock = kFillThreads * kElementsPerThread;
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  for (uint64_t first = blockIdx.x * kPerBlock + threadIdx.x; first < elements;
       first += gridDim.x * kPerBlock) {
    float values[kElementsPerThread];
#pragma unroll
    for (int i = 0; i < kElementsPerThread; ++i) {
      const uint64_t index = first + i * kFillThreads;
      const Division<uint64_t> line = divide(index, columns), matrix = divide(line.quotient, rows);
      const int row = matrix.remainder, column = line.remainder;
      const bool copied = what == Fill::kCopy || (what == Fill::kUpperTriangle && row <= column);
      values[i] = copied && index < elements ? *from[matrix.quotient].at(row, column) : row == column;
    }
#pragma unroll
    for (int i = 0; i < kElementsPerThread; ++i) {
      if (first + i * kFillThreads < elements) to[first + i * kFillThreads] = values[i];
    }
  }
}

}  // namespace

Status fill(const Matrices& to, Fill what, const Matrices& from, int batch, Stream stream) {
  const int64_t elements = int64_t{batch} * to.rows * to.columns;
  const int64_t blocks = std::min(ceil_div(elements, kFillThreads * kElementsPerThread), kMaxFillBlocks);
  return launch<fill_kernel>({dim3(blocks), dim3(kFillThreads)}, stream, to.data, what, from,
                             Divisor<uint64_t>(to.rows), Divisor<uint64_t>(to.columns),
                             static_cast<uint64_t>(elements));
}

}  // namespace ltx::qr
