#pragma once

namespace ltx::ptx {

inline void wait_for_prior_grid() {}
inline void release_next_grid() {}

}  // namespace ltx::ptx
