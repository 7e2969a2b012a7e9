#pragma once

#include "device/fp8.cuh"

namespace ltx::ptx {

template <class T>
constexpr bool kHasMma = true;

// 32 bytes along k, of a row of a or a column of b.
struct Line {
  uint32_t words[8];

  template <class T>
  float dot(const Line& other) const {
    constexpr int N = sizeof(words) / sizeof(T);
    if constexpr (std::is_same_v<T, int8_t>) {
      int total = 0;
      for (int i = 0; i < N; ++i)
        total += reinterpret_cast<const T*>(words)[i] * reinterpret_cast<const T*>(other.words)[i];
      return total;
    } else {
      const auto floats = [](const Line& line) { return emulator::bits_of<Packed<T, N>>(line).floats(); };
      return sum(floats(*this) * floats(other));
    }
  }
};

// From the four lanes that hold it, each in two of the words that it has offered.
inline Line gather(const emulator::Offer* lanes, int group, int first_word, int second_word) {
  Line line;
  for (int i = 0; i < 8; ++i)
    memcpy(&line.words[i], lanes[4 * group + i % 4].bytes + 4 * (i < 4 ? first_word : second_word), 4);
  return line;
}

inline void add_to(float& sum, float term) {
  sum += term;
}

inline void add_to(uint32_t& sum, float term) {
  sum += static_cast<int>(term);
}

template <class T, class Sum>
void mma(Sum* d, const uint32_t* a, const uint32_t* b) {
  const uint32_t own[] = {a[0], a[1], a[2], a[3], b[0], b[1]};
  const emulator::Offer* lanes = emulator::exchange(~0u, own, sizeof(own));
  const int lane = emulator::lane();
  for (int i = 0; i < 4; ++i) {
    add_to(d[i], gather(lanes, lane / 4, i / 2, i / 2 + 2).dot<T>(gather(lanes, lane % 4 * 2 + i % 2, 4, 5)));
  }
}

}  // namespace ltx::ptx
