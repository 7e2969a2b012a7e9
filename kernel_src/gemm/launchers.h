// One launcher for each source. They are weak: a build for a single arch leaves some out.
#pragma once

#include "gemm/api.h"

namespace ltx::gemm {

using Launcher = Status(const DecodeParams& params, const Plan& plan, const DeviceFacts& device,
                        Stream stream);

__attribute__((weak)) Launcher launch_simt, launch_sm75, launch_sm80, launch_sm90, launch_sm100;

}  // namespace ltx::gemm
