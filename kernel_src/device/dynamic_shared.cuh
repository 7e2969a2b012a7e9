#pragma once

namespace ltx {

// The block's dynamic shared memory, aligned as a SharedTile needs it.
template <class T>
__device__ __forceinline__ T* dynamic_shared() {
  extern __shared__ __align__(128) unsigned char dynamic_shared_bytes[];
  return reinterpret_cast<T*>(dynamic_shared_bytes);
}

}  // namespace ltx
