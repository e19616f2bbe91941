// Device memory, pinned memory and copies.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "simulator.h"

namespace simulator {
namespace {

// New memory holds this, so that a value which was never written does not pass for a zero.
// Beyond the limit it is left untouched, and so takes no room until it is used.
constexpr int kPoison = 0xCD;
constexpr size_t kMostPoisonedBytes = 4 << 20;

struct Allocation {
  size_t bytes;
  bool is_pinned;
  int device;
};

std::map<uintptr_t, Allocation>& allocations() {
  static auto& by_address = *new std::map<uintptr_t, Allocation>;
  return by_address;
}

// The one that holds all of these bytes. Null for ordinary host memory.
const Allocation* allocation_of(const void* start, size_t bytes) {
  const auto address = reinterpret_cast<uintptr_t>(start);
  auto found = allocations().upper_bound(address);
  if (found == allocations().begin()) return nullptr;
  --found;
  const size_t offset = address - found->first, size = found->second.bytes;
  return offset < size && bytes <= size - offset ? &found->second : nullptr;
}

cudaError_t allocate(void** start, size_t bytes, bool is_pinned) {
  const auto held = lock();
  if (breaks_capture()) return fail(cudaErrorStreamCaptureUnsupported);
  create_context();
  *start = nullptr;
  if (bytes == 0) return cudaSuccess;
  *start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
                -1, 0);
  if (*start == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  std::memset(*start, kPoison, std::min(bytes, kMostPoisonedBytes));
  allocations()[reinterpret_cast<uintptr_t>(*start)] = {bytes, is_pinned, current_device()};
  return cudaSuccess;
}

// Like the real calls, it first waits for the device.
cudaError_t deallocate(void* start) {
  const auto held = lock();
  if (!start) return cudaSuccess;
  const auto found = allocations().find(reinterpret_cast<uintptr_t>(start));
  if (found == allocations().end()) return fail(cudaErrorInvalidValue);
  for (int device = 0; device < kDevices; ++device) finish_device(device);
  munmap(start, found->second.bytes);
  allocations().erase(found);
  return cudaSuccess;
}

}  // namespace

void* checked_address(uint64_t address, size_t bytes, int device) {
  void* start = reinterpret_cast<void*>(address);
  if (address % bytes) throw Fault{"a misaligned access"};
  const Allocation* allocation = allocation_of(start, bytes);
  if (!allocation || allocation->is_pinned) throw Fault{"an access outside device memory"};
  if (allocation->device != device) throw Fault{"an access to another device's memory"};
  return start;
}

}  // namespace simulator

using namespace simulator;

extern "C" {

cudaError_t cudaMalloc(void** start, size_t bytes) { return allocate(start, bytes, false); }
cudaError_t cudaHostAlloc(void** start, size_t bytes, unsigned) {
  return allocate(start, bytes, true);
}
cudaError_t cudaFree(void* start) { return deallocate(start); }
cudaError_t cudaFreeHost(void* start) { return deallocate(start); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  const auto held = lock();
  *attributes = {};
  if (const Allocation* allocation = allocation_of(pointer, 1)) {
    attributes->type = allocation->is_pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = allocation->device;
  }
  return cudaSuccess;
}

// The device cannot reach ordinary host memory. So a copy from there reads it at once, and a copy
// to there waits. Any other copy reads its source only when it runs.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  const auto held = lock();
  if (bytes == 0) return cudaSuccess;
  for (const void* start : {from, static_cast<const void*>(to)}) {
    if (allocation_of(start, 1) && !allocation_of(start, bytes)) return fail(cudaErrorInvalidValue);
  }
  if (allocation_of(from, bytes)) {
    enqueue(stream, [=] { std::memmove(to, from, bytes); });
  } else {
    const std::string content(static_cast<const char*>(from), bytes);
    enqueue(stream, [=] { std::memcpy(to, content.data(), bytes); });
  }
  if (!allocation_of(to, bytes)) finish(stream);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  const auto held = lock();
  enqueue(stream, [=] { std::memset(to, value, bytes); });
  return cudaSuccess;
}

}  // extern "C"
