#pragma once

namespace ltx::ptx {

inline void copy_async(uint32_t to, const void* from, bool wanted) {
  emulator::start_copy(to, wanted ? from : nullptr, 16);
}

inline void copy_word_async(uint32_t to, const void* from, bool wanted) {
  emulator::start_copy(to, wanted ? from : nullptr, 4);
}

inline void commit_copies() {
  emulator::commit_copies();
}

template <int kPending>
void wait_for_copies() {
  emulator::finish_copies(kPending);
}

}  // namespace ltx::ptx
