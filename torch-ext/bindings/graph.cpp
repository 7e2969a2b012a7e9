#include "bindings/graph.h"

#include "host/graph.h"

namespace ltx::bindings {

void begin_recording(const Tensor& beside) {
  const DeviceScope device("beside", beside);
  check("begin_recording", ltx::begin_recording());
}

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

}  // namespace ltx::bindings
