// One launcher for each source. They are weak: a build for a single arch leaves some out.
#pragma once

#include "attention/backward/api.h"
#include "attention/int8/api.h"
#include "attention/neighborhood/api.h"

namespace ltx::attention {

using Launcher = Status(const Params& params, const Plan& plan, const DeviceFacts& device, Stream stream);

__attribute__((weak)) Launcher launch_simt, launch_sm75, launch_sm80, launch_sm90, launch_sm100;

using Int8Launcher = Status(const Int8Params& params, const DeviceFacts& device, Stream stream);

__attribute__((weak)) Int8Launcher launch_sm75_int8, launch_sm80_int8, launch_sm90_int8;

using NeighborhoodLauncher = Status(const NeighborhoodParams& params, const DeviceFacts& device,
                                    Stream stream);

__attribute__((weak)) NeighborhoodLauncher launch_simt_neighborhood, launch_sm75_neighborhood,
    launch_sm80_neighborhood, launch_sm90_neighborhood;

__attribute__((weak)) Status launch_sm90_backward(const BackwardParams& params, const DeviceFacts& device,
                                                  Stream stream);

}  // namespace ltx::attention
