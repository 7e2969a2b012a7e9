// The forward kernels' rows, with strides of any size.
#pragma once

#include "rowwise/rows.cuh"

namespace ltx::backward {

using rowwise::enter_grid;
using rowwise::OutputRow;
using rowwise::Row;
using RowGrid = rowwise::RowGrid<uint32_t>;
using RowIndex = rowwise::RowIndex<uint64_t>;

// The division stays in 32 bits. The wider strides cost one instruction each.
__device__ __forceinline__ RowIndex index_of(const RowGrid& grid, uint32_t row) {
  const auto index = grid.index(row);
  return {index.outer, index.middle, index.inner};
}

}  // namespace ltx::backward
