// Recycles the memory of one field's batches. Fresh memory would cost a page fault every 4 KiB.
//
// A thread gets back a buffer that it filled itself, if there is one. Overwriting lines that sit in
// another core's cache took up to three times as long.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <new>
#include <vector>

namespace torchshards {

class BufferPool : public std::enable_shared_from_this<BufferPool> {
 public:
  // Gives the memory back when it goes, and keeps the pool alive until then.
  struct Return {
    std::shared_ptr<BufferPool> pool;
    size_t worker;
    void operator()(void* memory) const { pool->give_back(memory, worker); }
  };
  using Buffer = std::unique_ptr<void, Return>;

  BufferPool(size_t bytes, size_t workers)
      : bytes_((bytes / kAlignment + 1) * kAlignment), workers_(workers) {
    spare_.reserve(kMaxSpare);
  }
  ~BufferPool() {
    for (const Spare& spare : spare_) std::free(spare.memory);
  }

  size_t bytes() const { return bytes_; }

  Buffer take(size_t worker) {
    void* memory = take_spare(worker);
    if (!memory) memory = std::aligned_alloc(kAlignment, bytes_);
    if (!memory) throw std::bad_alloc();
    return Buffer(memory, Return{shared_from_this(), worker});
  }

 private:
  static constexpr size_t kAlignment = 64;
  // Covers a ring, and a loop that holds a few batches and then drops them together.
  static constexpr size_t kMaxSpare = 32;

  struct Spare {
    void* memory;
    size_t worker;
  };

  void* take_spare(size_t worker) {
    std::lock_guard lock(mutex_);
    const auto own = std::find_if(spare_.rbegin(), spare_.rend(),
                                  [&](const Spare& spare) { return spare.worker == worker; });
    // Others' buffers are taken only once they pile up, which bounds the total.
    if (own == spare_.rend() && spare_.size() < std::min(2 * workers_, kMaxSpare)) return nullptr;
    const auto chosen = own == spare_.rend() ? spare_.begin() : own.base() - 1;
    void* memory = chosen->memory;
    spare_.erase(chosen);
    return memory;
  }

  void give_back(void* memory, size_t worker) {
    std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock && getpid() == pid_) lock.lock();  // after fork, its holder may be gone for good
    if (lock && spare_.size() < kMaxSpare) {
      spare_.push_back({memory, worker});
    } else {
      std::free(memory);
    }
  }

  const size_t bytes_, workers_;
  const pid_t pid_ = getpid();
  std::mutex mutex_;
  std::vector<Spare> spare_;
};

}  // namespace torchshards
