// A correct stream-ordered allocator for torch's CUDAPluggableAllocator, of the kind that RMM is:
// memory that is freed on a stream may be handed out again at once on that stream.
#include <cuda_runtime_api.h>

#include <map>
#include <utility>
#include <vector>

namespace {

constexpr size_t kPageBytes = 4096;

std::vector<void*>& free_blocks(cudaStream_t stream, size_t bytes) {
  static auto& blocks = *new std::map<std::pair<cudaStream_t, size_t>, std::vector<void*>>;
  return blocks[{stream, bytes / kPageBytes}];
}

}  // namespace

extern "C" void* pool_allocate(size_t bytes, int, cudaStream_t stream) {
  std::vector<void*>& blocks = free_blocks(stream, bytes);
  void* block = nullptr;
  if (blocks.empty()) {
    cudaMalloc(&block, (bytes / kPageBytes + 1) * kPageBytes);
  } else {
    block = blocks.back();
    blocks.pop_back();
  }
  return block;
}

extern "C" void pool_free(void* block, size_t bytes, int, cudaStream_t stream) {
  free_blocks(stream, bytes).push_back(block);
}
