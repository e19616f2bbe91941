// A stand-in for the CUDA runtime, which is preloaded under the real CUDA build of torch.
//
// Device memory is host memory, and a stream is a queue of work. torch's allocators, streams,
// events, guards and graphs are therefore the real ones. ../__init__.py says what it cannot show.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

namespace simulator {

constexpr int kDevices = 2;

using Work = std::function<void()>;

// Every entry point holds it. Queued work may call back into Python, and from there into CUDA.
std::unique_lock<std::recursive_mutex> lock();

// Sets the calling thread's last error, and returns it.
cudaError_t fail(cudaError_t error);

// Something that a GPU would abort for or get wrong. The tests collect these.
void report_fault(const std::string& description);

// devices.cpp
int current_device();
void create_context();  // on the current device, as most calls do

// streams.cpp
int device_of(cudaStream_t stream);
// With `is_slow`, it stays unfinished under either schedule until the host waits for it.
void enqueue(cudaStream_t stream, Work work, bool is_slow = false);
void finish(cudaStream_t stream);
void finish_device(int device);
// For calls that are illegal during a graph capture. If one is under way, it is spoilt.
bool breaks_capture();

// memory.cpp: where a kernel's access goes. Throws a Fault unless it is to its device's memory.
void* checked_address(uint64_t address, size_t bytes, int device);

struct Fault {
  const char* description;
};

struct Thread {
  uint32_t block_index, block_size, thread_index;
  int device;
};

struct Kernel {
  const char* name;
  void (*run_thread)(const std::vector<std::string>& parameters, Thread thread);
  std::vector<size_t> parameter_bytes;
};

// Those of torchshards. translate_ptx.py writes this function.
std::vector<Kernel> translated_kernels();

}  // namespace simulator
