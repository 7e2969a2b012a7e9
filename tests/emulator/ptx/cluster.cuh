#pragma once

namespace ltx::ptx {

inline void publish_barriers() {}

inline void sync_cluster() {
  emulator::sync_cluster();
}

}  // namespace ltx::ptx
