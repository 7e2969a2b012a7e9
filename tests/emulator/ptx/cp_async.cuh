#pragma once

namespace ltx::ptx {

inline void cp_async(uint32_t to, const void* from, bool wanted) {
  emulator::start_copy(to, wanted ? from : nullptr, 16);
}

inline void cp_async_word(uint32_t to, const void* from, bool wanted) {
  emulator::start_copy(to, wanted ? from : nullptr, 4);
}

inline void cp_async_commit() {
  emulator::commit_copies();
}

template <int kPending>
void cp_async_wait() {
  emulator::finish_copies(kPending);
}

}  // namespace ltx::ptx
