// A graph is the list of the work that was enqueued during its capture.
#include <map>
#include <thread>
#include <utility>

#include "device.h"

struct Graph {
  unsigned long long id;
  cudaStreamCaptureMode mode;
  std::thread::id capturer = std::this_thread::get_id();
  std::vector<Work> nodes;
  bool is_open = true, is_broken = false, calls_python = false;
};

namespace {
auto &mutex = *new std::mutex;
auto &captures = *new std::map<cudaStream_t, Graph *>;
unsigned long long last_id;
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

// CUDA's rule, from its manual for cudaThreadExchangeStreamCaptureMode.
bool binds_this_thread(const Graph &graph) {
  if (thread_mode == cudaStreamCaptureModeRelaxed) return false;
  if (graph.capturer == std::this_thread::get_id()) {
    return graph.mode != cudaStreamCaptureModeRelaxed;
  }
  return graph.mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
}
}  // namespace

Graph *capture_of(cudaStream_t stream) {
  std::lock_guard lock(mutex);
  auto found = captures.find(stream);
  return found == captures.end() ? nullptr : found->second;
}

void join_capture(cudaStream_t stream, Graph *graph) {
  std::lock_guard lock(mutex);
  if (graph->is_open) captures[stream] = graph;
}

bool capture_work(cudaStream_t stream, const Work &work) {
  Graph *graph = capture_of(stream);
  if (graph) graph->nodes.push_back(work);
  return graph;
}

bool breaks_a_capture() {
  std::lock_guard lock(mutex);
  bool breaks = false;
  for (auto [stream, graph] : captures) {
    if (binds_this_thread(*graph)) breaks = graph->is_broken = true;
  }
  return breaks;
}

EXPORTED bool emulated_is_capturing(cudaStream_t stream) { return capture_of(stream); }

EXPORTED void emulated_capture_python(cudaStream_t stream, void (*run)(long), long node) {
  capture_of(stream)->calls_python = true;
  capture_work(stream, [=] { run(node); });
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
  cudaThreadExchangeStreamCaptureMode(reinterpret_cast<cudaStreamCaptureMode *>(mode));
  return CUDA_SUCCESS;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  count_call(__func__);
  std::lock_guard lock(mutex);
  captures[stream] = new Graph{++last_id, mode};
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *out) {
  Graph *graph = capture_of(stream);
  if (!graph) return cudaErrorIllegalState;
  std::lock_guard lock(mutex);
  std::erase_if(captures, [&](auto &capture) { return capture.second == graph; });
  graph->is_open = false;
  *out = reinterpret_cast<cudaGraph_t>(graph);
  return graph->is_broken ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *out,
                                     const cudaGraphNode_t **, const cudaGraphEdgeData **,
                                     size_t *dependencies) {
  count_call(__func__);
  Graph *graph = capture_of(stream);
  *status = graph ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  if (id && graph) *id = graph->id;
  if (out) *out = reinterpret_cast<cudaGraph_t>(graph);
  if (dependencies) *dependencies = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  cudaStreamIsCapturing(stream, reinterpret_cast<cudaStreamCaptureStatus *>(status));
  return CUDA_SUCCESS;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *, size_t *count) {
  *count = reinterpret_cast<Graph *>(graph)->nodes.size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *out, cudaGraph_t graph,
                                          unsigned long long) {
  *out = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  count_call(__func__);
  auto *graph = reinterpret_cast<Graph *>(executable);
  Work replay = [graph] {
    for (auto &node : graph->nodes) node();
  };
  if (!graph->calls_python) {
    enqueue(stream, replay);
  } else if (!is_dry()) {
    // On the stream's thread it would need the GIL, which a host that waits for it may hold.
    finish(stream);
    replay();
  }
  return cudaSuccess;
}

// Graphs are few and small, so they are kept.
cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }
cudaError_t cudaGraphUpload(cudaGraphExec_t, cudaStream_t) { return cudaSuccess; }
