// A load's destination is NaNs until it lands, and a store reads its source when it is done.
#pragma once

#include "ptx/mbarrier.cuh"
#include "tensor_map.h"

namespace ltx::ptx {

// Calls body(shared, global) for each value of the box. Outside the tensor, `global` is null.
template <class Body>
void for_each_value(const emulator::TensorMap& map, int4 at, uint32_t address, Body body) {
  emulator::require(address % 1024 == 0 && at.x % 8 == 0, "a misaligned box");
  const auto inside = [&](int dim, int index) { return index >= 0 && index < map.sizes[dim]; };
  for (int row = 0; row < map.rows(); ++row) {
    const int y = at.y + row % map.box_rows, z = at.z + row / map.box_rows % map.box_planes;
    const int w = at.w + row / map.box_rows / map.box_planes;
    const bool has_row = inside(1, y) && inside(2, z) && inside(3, w);
    const int64_t offset = y * map.strides[0] + z * map.strides[1] + w * map.strides[2];
    for (int column = 0; column < 64; ++column) {
      void* shared = emulator::shared_pointer(emulator::swizzled(address + 128 * row + 2 * column), 2);
      const bool has_value = has_row && inside(0, at.x + column);
      body(*static_cast<uint16_t*>(shared),
           has_value ? reinterpret_cast<uint16_t*>(map.data + offset) + at.x + column : nullptr);
    }
  }
}

inline void start_box(uint32_t to, const CUtensorMap& opaque, int4 at, uint32_t barrier) {
  const auto map = emulator::bits_of<emulator::TensorMap>(opaque);
  for_each_value(map, at, to, [](uint16_t& shared, uint16_t*) { shared = 0xffff; });
  emulator::in_background([=] {
    for_each_value(map, at, to, [](uint16_t& shared, uint16_t* global) { shared = global ? *global : 0; });
    Barrier::at(barrier).count(0, -128 * map.rows());
  });
}

inline void tma_load(uint32_t to, const CUtensorMap& map, int4 at, uint32_t barrier) {
  emulator::require(emulator::in_block(to, 0) - to == emulator::in_block(barrier, 0) - barrier,
                    "a box whose barrier is in another block");
  start_box(to, map, at, barrier);
}

inline constexpr auto tma_load_once = tma_load;

inline void bulk_load(uint32_t to, const void* from, uint32_t bytes, uint32_t barrier) {
  emulator::require((reinterpret_cast<uintptr_t>(from) | bytes) % 16 == 0, "a misaligned bulk copy");
  emulator::shared_pointer(to + bytes - 16, 16);
  void* start = memset(emulator::shared_pointer(to, 16), 0xff, bytes);
  emulator::in_background([=] {
    memcpy(start, from, bytes);
    Barrier::at(barrier).count(0, -bytes);
  });
}

inline void tma_store(const CUtensorMap& opaque, int4 at, uint32_t from) {
  emulator::in_background([=, map = emulator::bits_of<emulator::TensorMap>(opaque)] {
    for_each_value(map, at, from, [](uint16_t& shared, uint16_t* global) {
      if (global) *global = shared;
    });
  });
}

inline void tma_store_wait() {
  emulator::wait_for_background();
}

inline void prefetch_tensor_map(const CUtensorMap&) {}
inline void tma_store_commit() {}
inline void fence_proxy_async() {}

}  // namespace ltx::ptx
