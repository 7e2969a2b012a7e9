#pragma once

namespace ltx {

template <class T>
T& swizzled_shared() {
  return *static_cast<T*>(emulator::dynamic_shared());
}

}  // namespace ltx
