// Recycles the memory of one field's batches. Fresh memory would cost a page fault every 4 KiB.
// Not thread-safe: the binding touches it only under the GIL.
#pragma once

#include <cstdlib>
#include <memory>
#include <new>
#include <vector>

namespace torchshards {

class BufferPool : public std::enable_shared_from_this<BufferPool> {
 public:
  // Gives the memory back when it goes, and keeps the pool alive until then.
  struct Return {
    std::shared_ptr<BufferPool> pool;
    void operator()(void* memory) const { pool->give_back(memory); }
  };
  using Buffer = std::unique_ptr<void, Return>;

  explicit BufferPool(size_t bytes) : bytes_((bytes / kAlignment + 1) * kAlignment) {
    spare_.reserve(kMaxSpare);
  }
  ~BufferPool() {
    for (void* memory : spare_) std::free(memory);
  }

  Buffer take() {
    void* memory = nullptr;
    if (spare_.empty()) {
      memory = std::aligned_alloc(kAlignment, bytes_);
      if (!memory) throw std::bad_alloc();
    } else {
      memory = spare_.back();
      spare_.pop_back();
    }
    return Buffer(memory, Return{shared_from_this()});
  }

 private:
  static constexpr size_t kAlignment = 64;
  // Covers a loop that holds a few batches for gradient accumulation, then drops them together.
  static constexpr size_t kMaxSpare = 16;

  void give_back(void* memory) {
    if (spare_.size() < kMaxSpare) {
      spare_.push_back(memory);
    } else {
      std::free(memory);
    }
  }

  size_t bytes_;
  std::vector<void*> spare_;
};

}  // namespace torchshards
