#pragma once

namespace ltx::ptx {

inline void pdl_wait() {}
inline void pdl_launch_dependents() {}

}  // namespace ltx::ptx
