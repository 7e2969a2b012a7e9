// Only what kernels without wgmma take from it.
#pragma once

namespace ltx::ptx {

constexpr int kWarpgroupSize = 128;
constexpr int kSwizzleBytes = 128;

template <int kRegisters>
void grow_registers() {}

template <int kRegisters>
void shrink_registers() {}

template <class Registers>
void pin(Registers&) {}

}  // namespace ltx::ptx
