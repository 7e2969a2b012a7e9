// The driver's cuTensorMapEncodeTiled, with its documented limits.
#include "tensor_map.h"

namespace {

CUresult encode(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* data,
                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box, const cuuint32_t*,
                CUtensorMapInterleave, CUtensorMapSwizzle swizzle, CUtensorMapL2promotion,
                CUtensorMapFloatOOBfill) {
  emulator::require(type == CU_TENSOR_MAP_DATA_TYPE_UINT16 && rank == 4 && box[0] == 64 &&
                        swizzle == CU_TENSOR_MAP_SWIZZLE_128B,
                    "a kind of tensor map that is not modelled");
  emulator::TensorMap made{static_cast<char*>(data), {}, {}, box[1], box[2], box[3]};
  bool valid = reinterpret_cast<uintptr_t>(data) % 16 == 0 && box[1] > 0 && box[1] <= 256;
  for (int dim = 0; dim < 4; ++dim) valid &= (made.sizes[dim] = sizes[dim]) > 0 && sizes[dim] <= 1ull << 32;
  for (int dim = 0; dim < 3; ++dim)
    valid &= (made.strides[dim] = strides[dim]) % 16 == 0 && strides[dim] < 1ull << 40;
  memcpy(map, &made, sizeof(made));
  return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // namespace

cudaError_t cudaGetDriverEntryPointByVersion(const char*, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult*) {
  *function = reinterpret_cast<void*>(static_cast<decltype(&cuTensorMapEncodeTiled)>(encode));
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int) {
  return cudaSuccess;
}
