#include <memory>
#include <optional>

#include "host/graph.h"
#include "host/launch.cuh"

namespace ltx {

struct Graph {
  cudaGraphExec_t executable = nullptr;
};

namespace {

#if CUDART_VERSION >= 13000
constexpr auto add_edges = cudaGraphAddDependencies;
#else
constexpr auto add_edges = cudaGraphAddDependencies_v2;
#endif

class GraphRecorder final : public LaunchObserver {
 public:
  GraphRecorder() : status_(to_status(cudaGraphCreate(&graph_, 0))) {}
  ~GraphRecorder() {
    if (graph_) cudaGraphDestroy(graph_);
  }

  void observe(const void* kernel, const cudaLaunchConfig_t& config, void** arguments) override {
    if (status_.ok()) status_ = to_status(add_node(kernel, config, arguments));
  }

  Graph* instantiate() {
    auto graph = std::make_unique<Graph>();
    if (status_.ok()) status_ = to_status(cudaGraphInstantiate(&graph->executable, graph_, 0));
    return status_.ok() ? graph.release() : nullptr;
  }

 private:
  cudaError_t add_node(const void* kernel, const cudaLaunchConfig_t& config, void** arguments) {
    const cudaKernelNodeParams params{const_cast<void*>(kernel), config.gridDim, config.blockDim,
                                      static_cast<unsigned>(config.dynamicSmemBytes), arguments};
    cudaGraphNode_t node = nullptr;
    cudaGraphEdgeData edge{};
    cudaError_t error = cudaGraphAddKernelNode(&node, graph_, nullptr, 0, &params);
    for (unsigned i = 0; i < config.numAttrs && error == cudaSuccess; ++i) {
      const cudaLaunchAttribute& attribute = config.attrs[i];
      if (attribute.id == cudaLaunchAttributeProgrammaticStreamSerialization) {
        edge.type = cudaGraphDependencyTypeProgrammatic;  // in a graph, the overlap belongs to the edge
        edge.from_port = cudaGraphKernelNodePortProgrammatic;
      } else {
        error = cudaGraphKernelNodeSetAttribute(node, attribute.id, &attribute.val);
      }
    }
    if (last_ && error == cudaSuccess) error = add_edges(graph_, &last_, &node, &edge, 1);
    last_ = node;
    return error;
  }

  cudaGraph_t graph_ = nullptr;
  cudaGraphNode_t last_ = nullptr;
  Status status_;
};

thread_local std::optional<GraphRecorder> recorder;

}  // namespace

Status begin_recording() {
  if (recorder) return {"this thread is recording already"};
  launch_observer = &recorder.emplace();
  return {};
}

Graph* end_recording() {
  Graph* graph = recorder ? recorder->instantiate() : nullptr;
  launch_observer = nullptr;
  recorder.reset();
  return graph;
}

Status replay(Graph* graph, Stream stream) {
  return to_status(cudaGraphLaunch(graph->executable, static_cast<cudaStream_t>(stream)));
}

void destroy(Graph* graph) {
  cudaGraphExecDestroy(graph->executable);
  delete graph;
}

}  // namespace ltx
