#pragma once

namespace ltx::ptx {

inline void store_global(void* address, uint4 words, bool wanted = true) {
  if (wanted) *static_cast<uint4*>(address) = words;
}

template <bool kOnce>
void load_or_zero(uint32_t (&words)[4], const void* address, bool wanted) {
  const uint4 loaded = wanted ? *static_cast<const uint4*>(address) : uint4{};
  memcpy(words, &loaded, sizeof(loaded));
}

inline int32_t load_fresh(const int32_t* address) {
  return *address;
}

inline void prefetch_line_to_l2(const void*) {}
inline void prefetch_to_l2(const void*, uint32_t) {}

}  // namespace ltx::ptx
