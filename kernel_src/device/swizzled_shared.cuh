#pragma once

namespace ltx {

// The block's dynamic shared memory, aligned as swizzled tiles need it.
template <class T>
__device__ __forceinline__ T& swizzled_shared() {
  extern __shared__ __align__(1024) unsigned char swizzled_shared_bytes[];
  return *reinterpret_cast<T*>(swizzled_shared_bytes);
}

}  // namespace ltx
