// Streams, events and graphs.
//
// A GPU may run a piece of work at any time from when it is queued until the host waits for it.
// Code that is right at both of those extremes has no race with the device:
//   late   work runs only when the host waits for it, or for something behind it
//   early  work runs as it is queued, unless its stream is held up
#include <cstdlib>
#include <cstring>
#include <utility>

#include "simulator.h"

using namespace simulator;

struct CUgraph_st {
  std::vector<Work> work;
  bool is_spoilt = false;
};

struct CUstream_st {
  int device;
  std::deque<Work> pending = {};
  uint64_t queued = 0, finished = 0;  // counts of work
  CUgraph_st* capture = nullptr;

  void run_until(uint64_t count) {
    while (finished < count && !pending.empty()) {
      const Work work = std::move(pending.front());
      pending.pop_front();
      work();
      ++finished;
    }
  }
};

// A place in a stream's queue.
struct CUevent_st {
  int device;
  CUstream_st* stream = nullptr;
  uint64_t place = 0;

  bool is_complete() const { return !stream || stream->finished >= place; }
  void wait() const {
    if (stream) stream->run_until(place);
  }
};

namespace simulator {
namespace {

bool is_early() {
  const char* schedule = std::getenv("SIMULATOR_SCHEDULE");
  return schedule && std::strcmp(schedule, "early") == 0;
}

thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

// Each device's default stream comes first.
std::deque<CUstream_st>& all_streams() {
  static auto& streams = *[] {
    auto* defaults = new std::deque<CUstream_st>;
    for (int device = 0; device < kDevices; ++device) defaults->push_back({device});
    return defaults;
  }();
  return streams;
}

CUstream_st& resolve(cudaStream_t stream) {
  const bool is_default = !stream || stream == cudaStreamLegacy || stream == cudaStreamPerThread;
  return is_default ? all_streams()[current_device()] : *stream;
}

}  // namespace

int device_of(cudaStream_t stream) { return resolve(stream).device; }

void enqueue(cudaStream_t handle, Work work, bool is_slow) {
  CUstream_st& stream = resolve(handle);
  if (stream.capture) return stream.capture->work.push_back(std::move(work));
  const bool was_idle = stream.pending.empty();
  stream.pending.push_back(std::move(work));
  ++stream.queued;
  if (was_idle && !is_slow && is_early()) stream.run_until(stream.queued);
}

void finish(cudaStream_t handle) { resolve(handle).run_until(resolve(handle).queued); }

// The newest streams go first, so that the default stream is not favoured.
void finish_device(int device) {
  for (size_t number = all_streams().size(); number-- > 0;) {
    if (all_streams()[number].device == device) finish(&all_streams()[number]);
  }
}

bool breaks_capture() {
  if (capture_mode == cudaStreamCaptureModeRelaxed) return false;
  bool broken = false;
  for (CUstream_st& stream : all_streams()) {
    if (stream.capture) broken = stream.capture->is_spoilt = true;
  }
  return broken;
}

}  // namespace simulator

extern "C" {

// For torch's own operators, which Python runs on the host.
void simulator_enqueue(cudaStream_t stream, void (*callback)(uint64_t), uint64_t argument) {
  const auto held = lock();
  enqueue(stream, [=] { callback(argument); });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0, *greatest = -1;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  const auto held = lock();
  create_context();
  *stream = &all_streams().emplace_back(CUstream_st{current_device()});
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const auto held = lock();
  if (resolve(stream).capture && breaks_capture()) return fail(cudaErrorStreamCaptureUnsupported);
  finish(stream);
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  const auto held = lock();
  if (breaks_capture()) return fail(cudaErrorStreamCaptureUnsupported);
  create_context();
  finish_device(current_device());
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  const auto held = lock();
  create_context();
  *event = new CUevent_st{current_device()};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  const auto held = lock();
  CUstream_st& stream = resolve(handle);
  if (stream.device != event->device) return fail(cudaErrorInvalidResourceHandle);
  *event = {stream.device, &stream, stream.queued};
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const auto held = lock();
  if (breaks_capture()) return fail(cudaErrorStreamCaptureUnsupported);
  return event->is_complete() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  const auto held = lock();
  if (breaks_capture()) return fail(cudaErrorStreamCaptureUnsupported);
  event->wait();
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  const auto held = lock();
  if (resolve(stream).capture && event->stream && !event->stream->capture) {
    return fail(cudaErrorStreamCaptureIsolation);
  }
  // A copy, since recording the event again does not move a wait that is already queued.
  enqueue(stream, [recorded = *event] { recorded.wait(); }, /*is_slow=*/!event->is_complete());
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  const auto held = lock();
  resolve(stream).capture = new CUgraph_st;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const auto held = lock();
  *status = resolve(stream).capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  const auto held = lock();
  if (id) *id = reinterpret_cast<uintptr_t>(resolve(stream).capture);
  if (graph) *graph = resolve(stream).capture;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const auto held = lock();
  *graph = std::exchange(resolve(stream).capture, nullptr);
  return (*graph)->is_spoilt ? fail(cudaErrorStreamCaptureInvalidated) : cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = graph->work.size();
  return cudaSuccess;
}

// A graph serves as its own executable. It is never freed, which also keeps its id unique.
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long) {
  *executable = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  const auto held = lock();
  for (const Work& work : reinterpret_cast<cudaGraph_t>(executable)->work) enqueue(stream, work);
  return cudaSuccess;
}

}  // extern "C"
