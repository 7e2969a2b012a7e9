#pragma once

#include <cuda.h>

#include "host/launch.cuh"

namespace ltx {

// A 4-D tensor of 16-bit values, fastest dimension first; that one is contiguous.
struct MappedTensor {
  const void* data;
  int64_t sizes[4];
  int64_t strides[3];  // of dimensions 1 to 3, in elements
};

// Its sizes in dimensions 1 to 3. It arrives as rows of 64 values, swizzled for wgmma.
struct Box {
  cuuint32_t rows, planes, volumes;

  Box(int rows, int planes = 1, int volumes = 1) : rows(rows), planes(planes), volumes(volumes) {}
};

inline Status make_tensor_map(CUtensorMap* map, const MappedTensor& tensor, Box shape) {
  // Through the runtime, so that the extension loads where there is no driver.
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault, nullptr);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  if (encode == nullptr) return {"the driver has no tensor maps"};

  cuuint64_t sizes[4], strides[3];
  for (int dim = 0; dim < 4; ++dim) sizes[dim] = tensor.sizes[dim];
  for (int dim = 0; dim < 3; ++dim)
    strides[dim] = sizes[dim + 1] == 1 ? kVectorBytes : 2 * tensor.strides[dim];
  const cuuint32_t box[4] = {64, shape.rows, shape.planes, shape.volumes};
  const cuuint32_t steps[4] = {1, 1, 1, 1};
  const auto attempt = [&] {
    return encode(map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, const_cast<void*>(tensor.data), sizes, strides, box,
                  steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult result = attempt();
  if (int device = 0; result == CUDA_ERROR_INVALID_CONTEXT && cudaGetDevice(&device) == cudaSuccess) {
    cudaSetDevice(device);  // a thread that has launched nothing yet has no context
    result = attempt();
  }
  return {result == CUDA_SUCCESS ? nullptr : "a tensor's layout does not fit a tensor map"};
}

}  // namespace ltx
