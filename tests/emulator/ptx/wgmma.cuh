// Only what kernels without wgmma take from it.
#pragma once

namespace ltx::ptx {

constexpr int kWarpgroupSize = 128;
constexpr int kSwizzleBytes = 128;

template <int kRegisters>
void setmaxnreg_inc() {}

template <int kRegisters>
void setmaxnreg_dec() {}

template <class Registers>
void fence_operand(Registers&) {}

}  // namespace ltx::ptx
