// CUDA graphs, whose handles Python owns. `beside` is any tensor on the graph's device.
#include "host/graph.h"

#include "bindings/library.h"
#include "bindings/tensor.h"

namespace ltx::bindings {
namespace {

#if defined(CUDA_KERNEL)
void begin_recording(const Tensor& beside) {
  const DeviceScope device("beside", beside);
  check("begin_recording", ltx::begin_recording());
}

// The graph's handle, or zero if there is none.
int64_t end_recording(const Tensor& beside) {
  const DeviceScope device("beside", beside);
  return reinterpret_cast<int64_t>(ltx::end_recording());
}

void replay_graph(const Tensor& beside, int64_t graph) {
  const DeviceScope device("beside", beside);
  check("replay_graph", replay(reinterpret_cast<Graph*>(graph), device.stream()));
}

void destroy_graph(int64_t graph) {
  destroy(reinterpret_cast<Graph*>(graph));
}
#else
void destroy_graph(int64_t) {}
#endif

const Op kOps[] = {
    LTX_CUDA_OP(begin_recording, "(Tensor beside) -> ()"),
    LTX_CUDA_OP(end_recording, "(Tensor beside) -> int"),
    LTX_CUDA_OP(replay_graph, "(Tensor beside, int graph) -> ()"),
    LTX_HOST_OP(destroy_graph, "(int graph) -> ()"),
};

}  // namespace
}  // namespace ltx::bindings
