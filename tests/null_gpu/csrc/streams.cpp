// Streams, events and graphs, with CUDA's rules on what may happen during a capture.
#include <map>
#include <thread>
#include <utility>
#include <vector>

#include "null_gpu.h"

struct CUstream_st {
  int priority;
};

struct CUevent_st {
  cudaGraph_t recorded_in = nullptr;
};

struct CUgraph_st {
  unsigned long long id;
  cudaStreamCaptureMode mode;
  std::thread::id thread = std::this_thread::get_id();
  bool is_open = true, is_valid = true;
  std::vector<std::string> nodes = {};
};

namespace null_gpu {
namespace {

auto& captures = *new std::map<cudaStream_t, cudaGraph_t>;
unsigned long long last_capture_id = 0;
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

cudaGraph_t capture_on(cudaStream_t stream) {
  auto held = lock();
  auto found = captures.find(stream);
  return found == captures.end() ? nullptr : found->second;
}

cudaError_t invalidate(cudaGraph_t graph, const std::string& name) {
  graph->is_valid = false;
  return refuse(cudaErrorStreamCaptureUnsupported, name + " during a capture");
}

// As the documentation of cudaThreadExchangeStreamCaptureMode has it.
bool restricts_this_thread(cudaGraph_t graph) {
  if (thread_mode == cudaStreamCaptureModeRelaxed) return false;
  if (graph->thread == std::this_thread::get_id()) return graph->mode != cudaStreamCaptureModeRelaxed;
  return thread_mode == cudaStreamCaptureModeGlobal && graph->mode == cudaStreamCaptureModeGlobal;
}

}  // namespace

cudaError_t forbid_during_capture(const char* name) {
  auto held = lock();
  for (auto [stream, graph] : captures) {
    if (restricts_this_thread(graph)) return invalidate(graph, name);
  }
  return cudaSuccess;
}

cudaError_t forbid_on_captured(cudaStream_t stream, const char* name) {
  auto graph = capture_on(stream);
  return graph ? invalidate(graph, name) : cudaSuccess;
}

cudaError_t enqueue(cudaStream_t stream, const char* kind, const std::string& name) {
  auto held = lock();
  if (auto graph = capture_on(stream)) {
    graph->nodes.push_back(name);
    return cudaSuccess;
  }
  // Stricter than CUDA, which would run this once and leave it out of the graph.
  if (auto error = forbid_during_capture("work on another stream")) return error;
  log(kind, name);
  return cudaSuccess;
}

cudaError_t synchronize(cudaStream_t stream, const char* name) {
  if (auto error = forbid_on_captured(stream, name)) return error;
  if (auto error = forbid_during_capture(name)) return error;
  log("synchronization", name);
  return cudaSuccess;
}

extern "C" {

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
  *stream = new CUstream_st{priority};
  return cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithPriority(stream, 0, 0); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream) { return cudaStreamCreate(stream); }

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  *priority = stream ? stream->priority : 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() { return synchronize(nullptr, "cudaDeviceSynchronize"); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return synchronize(stream, "cudaStreamSynchronize"); }
cudaError_t cudaEventSynchronize() { return synchronize(nullptr, "cudaEventSynchronize"); }
cudaError_t cudaEventQuery() { return forbid_during_capture("cudaEventQuery"); }

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event) { return cudaEventCreate(event); }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  event->recorded_in = capture_on(stream);
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream) { return cudaEventRecord(event, stream); }

cudaError_t cudaEventElapsedTime(float* milliseconds) {
  *milliseconds = 1;
  return cudaSuccess;
}

// A stream that waits for a captured event joins that capture.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event) {
  auto held = lock();
  auto graph = event->recorded_in;
  if (!graph || !graph->is_open) return cudaSuccess;
  if (!stream) return invalidate(graph, "a wait by the default stream");
  captures[stream] = graph;
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  auto held = lock();
  if (!stream) return refuse(cudaErrorStreamCaptureUnsupported, "a capture of the default stream");
  if (auto error = forbid_on_captured(stream, "a second capture")) return error;
  captures[stream] = new CUgraph_st{++last_capture_id, mode};
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* result) {
  auto held = lock();
  auto graph = capture_on(stream);
  if (!graph) return refuse(cudaErrorIllegalState, "to end a capture that never began");
  graph->is_open = false;
  std::erase_if(captures, [&](auto& entry) { return entry.second == graph; });
  *result = graph->is_valid ? graph : nullptr;
  if (!graph->is_valid) return fail(cudaErrorStreamCaptureInvalidated);
  log("capture", std::to_string(stream->priority));
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* result) {
  auto graph = capture_on(stream);
  *status = cudaStreamCaptureStatusNone;
  if (!graph) return cudaSuccess;
  *status = graph->is_valid ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusInvalidated;
  if (id) *id = graph->id;
  if (result) *result = graph;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status, nullptr, nullptr);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, void*, size_t* count) {
  *count = graph->nodes.size();
  return cudaSuccess;
}

// A graph is its own executable.
cudaError_t cudaGraphInstantiateWithFlags(cudaGraph_t* executable, cudaGraph_t graph) {
  *executable = graph;
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraph_t graph, cudaStream_t stream) {
  return enqueue(stream, "replay", std::to_string(graph->nodes.size()));
}

}  // extern "C"
}  // namespace null_gpu
