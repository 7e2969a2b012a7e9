#pragma once

namespace ltx::ptx {

inline uint32_t shared_address(const void* pointer) {
  return emulator::shared_address(pointer);
}

// Calls body(word, pair) for this lane's pair of each of four 8x8 matrices.
template <class Body>
void for_each_pair(uint32_t row_address, Body body) {
  const emulator::Offer* rows = emulator::exchange(~0u, &row_address, sizeof(row_address));
  for (int word = 0; word < 4; ++word) {
    const auto row = emulator::bits_of<uint32_t>(rows[8 * word + emulator::lane() / 4]);
    body(word, static_cast<uint32_t*>(emulator::shared_pointer(row, 16))[emulator::lane() % 4]);
  }
  __syncwarp();
}

inline void ldmatrix(uint32_t (&to)[4], uint32_t row_address) {
  for_each_pair(row_address, [&](int word, uint32_t pair) { to[word] = pair; });
}

inline void stmatrix(uint32_t row_address, const uint32_t (&from)[4]) {
  for_each_pair(row_address, [&](int word, uint32_t& pair) { pair = from[word]; });
}

// Calls body(word, half, value) for this lane's values of N transposed 8x8 matrices.
template <int N, class Body>
void for_each_transposed(uint32_t row_address, Body body) {
  const emulator::Offer* rows = emulator::exchange(~0u, &row_address, sizeof(row_address));
  for (int i = 0; i < 2 * N; ++i) {
    const auto row = emulator::bits_of<uint32_t>(rows[i / 2 * 8 + emulator::lane() % 4 * 2 + i % 2]);
    body(i / 2, i % 2, static_cast<uint16_t*>(emulator::shared_pointer(row, 16))[emulator::lane() / 4]);
  }
  __syncwarp();
}

inline void ldmatrix_trans(uint32_t (&to)[4], uint32_t row_address) {
  for_each_transposed<4>(row_address, [&](int word, int half, uint16_t value) {
    to[word] = half ? to[word] | value << 16 : value;
  });
}

template <int N>
void stmatrix_trans(uint32_t row_address, const uint32_t (&from)[N]) {
  for_each_transposed<N>(row_address,
                         [&](int word, int half, uint16_t& value) { value = from[word] >> 16 * half; });
}

}  // namespace ltx::ptx
