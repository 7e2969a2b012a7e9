#pragma once

#include "ptx/cp_async.cuh"

namespace ltx::ptx {

inline void copy_word_async(uint32_t to, const void* from, bool wanted) {
  emulator::start_copy(to, wanted ? from : nullptr, 4);
}

}  // namespace ltx::ptx
