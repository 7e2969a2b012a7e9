// Finding pixels, and launching over them.
#pragma once

#include <limits>

#include "conv/api.h"
#include "rowwise/slice.cuh"

namespace ltx::conv {

using rowwise::for_each;
using rowwise::pdl_launch_and_wait;

constexpr int kThreads = 256;

// Blocks as (sample, frame, part of a frame), or any other three nested counts.
using BlockGrid = rowwise::RowGrid<uint32_t>;

template <auto kKernel, class... Args>
Status launch_blocks(int64_t outer, int64_t middle, int64_t inner, dim3 block, Stream stream,
                     const Args&... args) {
  if (outer * middle * inner > std::numeric_limits<int32_t>::max()) return {"the tensor is too large"};
  const BlockGrid grid(outer, middle, inner);
  return launch<kKernel>({dim3(grid.rows), block}, stream, grid, args...);
}

template <class T>
__device__ __forceinline__ const T* frame_of(const Video& video, uint32_t sample, uint32_t frame) {
  return static_cast<const T*>(video.data) + sample * video.batch_stride + frame * video.frame_stride;
}

}  // namespace ltx::conv
