// Devices, their contexts, and errors.
#include <cuda.h>
#include <unistd.h>

#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "simulator.h"

namespace simulator {
namespace {

constexpr size_t kMemoryBytes = size_t{80} << 30;

thread_local int current = 0;
thread_local cudaError_t last_error = cudaSuccess;
bool has_context[kDevices] = {};

// State is never destroyed, since torch calls CUDA from its own static destructors.
std::string& faults() {
  static auto& text = *new std::string;
  return text;
}

// As compute-sanitizer does, for faults that no test has collected.
__attribute__((destructor)) void exit_if_faults_are_left() {
  const char* status = std::getenv("SIMULATOR_ERROR_EXITCODE");
  if (!status || faults().empty()) return;
  std::fputs(faults().c_str(), stderr);
  _exit(std::atoi(status));
}

}  // namespace

std::unique_lock<std::recursive_mutex> lock() {
  static auto& mutex = *new std::recursive_mutex;
  return std::unique_lock(mutex);
}

cudaError_t fail(cudaError_t error) { return last_error = error; }
void report_fault(const std::string& description) { faults() += description + "\n"; }
int current_device() { return current; }
void create_context() { has_context[current] = true; }

}  // namespace simulator

using namespace simulator;

extern "C" {

// One a line. They are forgotten, and the text lasts until the next call.
const char* simulator_take_faults() {
  const auto held = lock();
  static auto& taken = *new std::string;
  return (taken = std::exchange(faults(), "")).c_str();
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = kDevices;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current;
  return cudaSuccess;
}

// Since CUDA 12 this makes a context, which takes hundreds of megabytes of a real device.
cudaError_t cudaSetDevice(int device) {
  const auto held = lock();
  if (device < 0 || device >= kDevices) return fail(cudaErrorInvalidDevice);
  current = device;
  create_context();
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  std::strcpy(properties->name, "simulated device");
  properties->major = 9;
  properties->totalGlobalMem = kMemoryBytes;
  properties->multiProcessorCount = 1;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = properties->maxThreadsPerMultiProcessor = 1024;
  for (int& size : properties->maxGridSize) size = INT_MAX;
  for (int& size : properties->maxThreadsDim) size = 1024;
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = kMemoryBytes;
  return cudaSuccess;
}

// torch takes these two from the driver, whose library this one is named after.
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  const auto held = lock();
  *flags = 0;
  *active = has_context[device];
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(&has_context[current]);
  return CUDA_SUCCESS;
}

}  // extern "C"
