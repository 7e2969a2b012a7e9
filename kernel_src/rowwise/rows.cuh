// Finding and reading rows, for all the row kernels.
#pragma once

#include "device/integer.cuh"
#include "device/vector.cuh"
#include "host/launch.cuh"
#include "ptx/pdl.cuh"
#include "rowwise/api.h"
#include "rowwise/plan.h"

namespace ltx::rowwise {

// Index is uint32_t in the tuned kernels, where 64-bit division would be a third of all instructions,
// and uint64_t in those that take any size. Addresses have 64 bits in both.
template <class Index>
struct RowIndex {
  Index outer, middle, inner;
};

// Splits a flat row number into its index.
template <class Index>
struct RowGrid {
  Index rows;
  Divisor<Index> middle, inner;

  RowGrid(int64_t outer_size, int64_t middle_size, int64_t inner_size)
      : rows(outer_size * middle_size * inner_size), middle(middle_size), inner(inner_size) {}
  explicit RowGrid(const Shape& shape) : RowGrid(shape.sizes[0], shape.sizes[1], shape.sizes[2]) {}

  __device__ __forceinline__ RowIndex<Index> index(Index row) const {
    const Division<Index> by_inner = divide(row, inner);
    const Division<Index> by_middle = divide(by_inner.quotient, middle);
    return {by_middle.quotient, by_middle.remainder, by_inner.remainder};
  }
};

// For strides of any size, which cost one instruction each. The division stays in 32 bits.
__device__ __forceinline__ RowIndex<uint64_t> wide_index(const RowGrid<uint32_t>& grid, uint32_t row) {
  const auto index = grid.index(row);
  return {index.outer, index.middle, index.inner};
}

// One row of an operand, as a sequence of vectors of N elements.
template <int N>
struct Row {
  const char* start;
  int64_t column_stride;
  Dtype dtype;

  __device__ __forceinline__ explicit Row(const Operand& operand)
      : start(static_cast<const char*>(operand.data)),
        column_stride(operand.column_stride),
        dtype(operand.dtype) {}

  template <class Index>
  __device__ __forceinline__ Row(const Operand& operand, RowIndex<Index> index) : Row(operand) {
    start += uint64_t{index.outer} * static_cast<Index>(operand.row_strides[0]);
    start += uint64_t{index.middle} * static_cast<Index>(operand.row_strides[1]);
    start += uint64_t{index.inner} * static_cast<Index>(operand.row_strides[2]);
  }

  template <class T>
  __device__ __forceinline__ Packed<T, N> packed(uint64_t vector) const {
    return load<T, N>(start + vector * (N == 1 ? column_stride : N * sizeof(T)));
  }

  // T is the operand's type, or void if that is known only at run time.
  template <class T = void>
  __device__ __forceinline__ Floats<N> floats(uint64_t vector) const {
    if constexpr (std::is_void_v<T>) {
      if (dtype == Dtype::kFloat32) return floats<float>(vector);
      const auto bits = packed<__half>(vector);
      return dtype == Dtype::kFloat16 ? bits.floats()
                                      : reinterpret_cast<const Packed<__nv_bfloat16, N>&>(bits).floats();
    } else {
      return packed<T>(vector).floats();
    }
  }
};

// One row of a contiguous output.
template <class T, int N>
struct OutputRow {
  T* start;

  template <class Index>
  __device__ __forceinline__ OutputRow(void* data, Index row, Index vectors_per_row)
      : start(static_cast<T*>(data) + uint64_t{row} * vectors_per_row * N) {}

  __device__ __forceinline__ void write(uint64_t vector, const Packed<T, N>& values) const {
    store(start + vector * N, values);
  }
  __device__ __forceinline__ void write_if(bool wanted, uint32_t vector, const Packed<T, N>& values) const {
    ptx::store_global(start + uint64_t{vector} * N, reinterpret_cast<const uint4&>(values), wanted);
  }
  __device__ __forceinline__ void write(uint64_t vector, const Floats<N>& values) const {
    write(vector, pack<T>(values));
  }
};

// The row of the calling thread in a Plan's block.
template <class Index>
__device__ __forceinline__ Index thread_row() {
  return Index{blockIdx.x} * blockDim.y + threadIdx.y;
}

inline LaunchShape launch_shape(const Plan& plan, int64_t rows) {
  return {dim3(ceil_div(rows, plan.rows_per_block)), dim3(plan.threads_per_row, plan.rows_per_block)};
}

// Row kernels are too short for a later point to matter, so they let the next one in at once.
__device__ __forceinline__ void pdl_launch_and_wait() {
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
}

}  // namespace ltx::rowwise
