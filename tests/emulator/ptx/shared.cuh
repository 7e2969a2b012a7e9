#pragma once

namespace ltx::ptx {

inline uint32_t shared_address(const void* pointer) {
  return emulator::shared_address(pointer);
}

}  // namespace ltx::ptx
