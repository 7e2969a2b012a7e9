#pragma once

#include <cstdint>

namespace ltx {

template <class A, class B>
constexpr auto ceil_div(A value, B divisor) {
  return (value + divisor - 1) / divisor;
}

template <class A, class B>
constexpr auto round_up(A value, B multiple) {
  return ceil_div(value, multiple) * multiple;
}

constexpr int ceil_log2(int64_t value) {
  int bits = 0;
  while ((int64_t{1} << bits) < value) ++bits;
  return bits;
}

// Turns division by a launch constant into a multiplication. Index is uint32_t or uint64_t, and the
// result is exact for dividends that leave its top bit clear.
template <class Index>
struct Divisor {
  Index value = 1;
  Index multiplier = 0;
  int shift = 0;

  Divisor() = default;
  explicit Divisor(int64_t divisor) : value(divisor), shift(ceil_log2(divisor)) {
    constexpr int kBits = 8 * sizeof(Index) - 1;
    multiplier = static_cast<Index>(ceil_div(static_cast<unsigned __int128>(1) << (kBits + shift), divisor));
  }
};

}  // namespace ltx
