// Recycles the memory of one output's arrays. Fresh memory would cost a page fault every 4 KiB.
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
  // The deleter of a Buffer. It gives the memory back, and keeps the pool alive until then.
  struct Return {
    std::shared_ptr<BufferPool> pool;
    size_t worker, bytes;
    void operator()(void* memory) const { pool->give_back(memory, worker, bytes); }
  };
  using Buffer = std::unique_ptr<void, Return>;

  explicit BufferPool(size_t workers) : workers_(workers) { spare_.reserve(kMaxSpare); }
  ~BufferPool() { free_spares(); }

  // All of a pool's buffers have one size, which grows when a request exceeds it.
  Buffer take(size_t least_bytes, size_t worker) {
    std::unique_lock lock(mutex_);
    if (least_bytes >= bytes_) {
      // Without a margin, each small increase would replace all the buffers.
      const size_t margin = bytes_ ? least_bytes / 8 : 0;
      bytes_ = ((least_bytes + margin) / kAlignment + 1) * kAlignment;
      free_spares();
    }
    const size_t bytes = bytes_;
    void* memory = take_spare(worker);
    lock.unlock();
    if (!memory) memory = std::aligned_alloc(kAlignment, bytes);
    if (!memory) throw std::bad_alloc();
    return Buffer(memory, Return{shared_from_this(), worker, bytes});
  }

 private:
  static constexpr size_t kAlignment = 64;
  // Enough for a whole ring, and for a loop that holds a few batches and then drops them together.
  static constexpr size_t kMaxSpare = 32;

  struct Spare {
    void* memory;
    size_t worker;
  };

  void* take_spare(size_t worker) {
    const auto own = std::find_if(spare_.rbegin(), spare_.rend(),
                                  [&](const Spare& spare) { return spare.worker == worker; });
    // Other threads' buffers are taken only once they pile up, which bounds the total.
    if (own == spare_.rend() && spare_.size() < std::min(2 * workers_, kMaxSpare)) return nullptr;
    const auto chosen = own == spare_.rend() ? spare_.begin() : own.base() - 1;
    void* memory = chosen->memory;
    spare_.erase(chosen);
    return memory;
  }

  void give_back(void* memory, size_t worker, size_t bytes) {
    std::unique_lock lock(mutex_, std::try_to_lock);
    // After fork, the thread that holds the lock may not exist in this process.
    if (!lock && getpid() == pid_) lock.lock();
    if (lock && bytes == bytes_ && spare_.size() < kMaxSpare) {
      spare_.push_back({memory, worker});
    } else {
      std::free(memory);
    }
  }

  void free_spares() {
    for (const Spare& spare : spare_) std::free(spare.memory);
    spare_.clear();
  }

  const size_t workers_;
  const pid_t pid_ = getpid();
  std::mutex mutex_;
  size_t bytes_ = 0;
  std::vector<Spare> spare_;
};

}  // namespace torchshards
