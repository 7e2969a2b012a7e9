// CUDA graphs, built node by node from the launches of one thread.
//
// While a stream is being captured, no thread of the process may synchronise the device. This captures none.
#pragma once

#include "host/status.h"

namespace ltx {

struct Graph;

// Until end_recording(), each launch of this thread also joins a graph, as a node after the one before.
Status begin_recording();
// Null if a node could not be added or the graph instantiated. The launches have run all the same.
Graph* end_recording();

Status replay(Graph* graph, Stream stream);
// Replays that are queued still run.
void destroy(Graph* graph);

}  // namespace ltx
