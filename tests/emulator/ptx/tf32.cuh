#pragma once

namespace ltx::ptx {

// Each term is cut off one bit below the last of the largest, and the sum is cut off again: nothing rounds.
inline float truncated_sum(const double (&terms)[9]) {
  double largest = 0.0, plain = 0.0;
  for (double term : terms) largest = std::max(largest, fabs(term)), plain += term;
  if (largest == 0.0 || !std::isfinite(plain)) return plain;
  constexpr uint64_t kExponent = uint64_t{0x7ff} << 52, kBelowFloat = (1 << 29) - 1;
  const double unit = emulator::bits_of<double>(emulator::bits_of<uint64_t>(largest) & kExponent) * 0x1p-24;
  const double per_unit = 1.0 / unit;
  int64_t units = 0;
  for (double term : terms) units += static_cast<int64_t>(term * per_unit);
  return emulator::bits_of<double>(emulator::bits_of<uint64_t>(units * unit) & ~kBelowFloat);
}

inline void mma_tf32(float (&d)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  struct Fragments {
    float a[4], b[2];
  } own;
  for (int i = 0; i < 4; ++i) own.a[i] = __uint_as_float(a[i] & 0xffffe000);
  for (int i = 0; i < 2; ++i) own.b[i] = __uint_as_float(b[i] & 0xffffe000);
  const emulator::Offer* lanes = emulator::exchange(~0u, &own, sizeof(own));
  const auto of = [&](int lane) { return reinterpret_cast<const Fragments*>(lanes + lane); };

  const int lane = emulator::lane();
  for (int i = 0; i < 4; ++i) {
    const int row = lane / 4 + 8 * (i / 2), column = 2 * (lane % 4) + i % 2;
    double terms[9];
    for (int k = 0; k < 8; ++k) {
      terms[k] = double{of(row % 8 * 4 + k % 4)->a[row / 8 + 2 * (k / 4)]} * of(column * 4 + k % 4)->b[k / 4];
    }
    terms[8] = d[i];
    d[i] = truncated_sum(terms);
  }
}

}  // namespace ltx::ptx
