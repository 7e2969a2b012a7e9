// CUDA graphs for graphs/recording.py, which owns the handles. `beside` is any tensor on the graph's device.
#pragma once

#include "bindings/tensor.h"

namespace ltx::bindings {

void begin_recording(const Tensor& beside);
// The graph's handle, or zero if there is none.
int64_t end_recording(const Tensor& beside);
void replay_graph(const Tensor& beside, int64_t graph);
void destroy_graph(int64_t graph);

}  // namespace ltx::bindings
