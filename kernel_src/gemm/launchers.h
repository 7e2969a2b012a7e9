// One launcher for each source. They are weak: a build for a single arch leaves some out.
#pragma once

#include "gemm/backward.h"

namespace ltx::gemm {

template <class P>
using Launcher = Status(const P& params, const Plan& plan, const DeviceFacts& device, Stream stream);

__attribute__((weak)) Launcher<DecodeParams> launch_simt, launch_sm75, launch_sm80, launch_sm90,
    launch_sm90_split, launch_sm100;
__attribute__((weak)) Launcher<Int8Params> launch_sm75_int8, launch_sm80_int8, launch_sm90_int8;
__attribute__((weak)) Launcher<Fp8Params> launch_sm90_fp8;
__attribute__((weak)) Launcher<DgradParams> launch_sm90_dgrad;
__attribute__((weak)) Launcher<ThinParams> launch_sm90_thin;

__attribute__((weak)) Status launch_append(const DecodeParams& params, Stream stream);

}  // namespace ltx::gemm
