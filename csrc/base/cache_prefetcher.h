// Loads the next rows into the CPU's cache, a line at a time, while the current rows are written.
// Reading shuffled rows is bound by memory latency and widening them by stores, so the two overlap.
#pragma once

#include <cstddef>
#include <cstdint>

namespace torchshards {

// Prefetches into the L2 cache. Without the asm, GCC deletes calls of functions that only prefetch.
inline void prefetch(const void* address) {
  __builtin_prefetch(address, /*write=*/0, /*locality=*/2);
  asm volatile("");
}

// After this many bytes of one range, the CPU's own prefetcher has taken over.
constexpr uint64_t kMostPrefetched = 32 << 10;

struct Bytes {
  const uint8_t *start, *end;
};

class CachePrefetcher {
 public:
  CachePrefetcher() = default;
  CachePrefetcher(const Bytes* ranges, size_t count) : next_(ranges), last_(ranges + count) {}

  // Prefetches the next cache line.
  void step() {
    if (at_ >= end_) {
      if (next_ == last_) return;
      at_ = reinterpret_cast<uintptr_t>(next_->start) & ~uintptr_t{63};
      end_ = reinterpret_cast<uintptr_t>(next_++->end);
    }
    prefetch(reinterpret_cast<const void*>(at_));
    at_ += 64;
  }

  // Prefetches all that is left.
  void finish() {
    while (at_ < end_ || next_ != last_) step();
  }

 private:
  const Bytes *next_ = nullptr, *last_ = nullptr;
  uintptr_t at_ = 0, end_ = 0;
};

}  // namespace torchshards
