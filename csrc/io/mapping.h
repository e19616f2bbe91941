// A read-only mapping of a whole file, which can tell whether the file has been truncated.
#pragma once

#include <cstdint>
#include <cstring>
#include <memory>

#include "io/bus_guard.h"

namespace torchshards {

constexpr uint64_t kHugePageBytes = 2 << 20;

struct Mapping {
  const uint8_t* data = nullptr;
  uint64_t size = 0;
  // A truncated file gives SIGBUS only on pages that it has lost entirely. The rest of its new last
  // page reads as zeros. The canary is a copy of the file's last non-zero bytes, which any harmful
  // truncation changes, so every read ends by comparing them. Plain memory has an empty canary.
  uint64_t canary_offset = 0, canary_size = 0, canary = 0;

  // Calls read(), which must obey the rules of run_guarded(). False if the file was truncated or
  // its disk failed, and then whatever read() saw must be thrown away.
  template <class Read>
  bool read_guarded(Read&& read) const {
    bool intact = false;
    const bool finished = run_guarded([&] {
      read();
      std::atomic_signal_fence(std::memory_order_seq_cst);
      intact = is_intact();
    });
    return finished && intact;
  }

  // These two touch the mapping, so call them only inside run_guarded().
  bool is_intact() const { return read_canary() == canary; }
  uint64_t read_canary() const {
    uint64_t value = 0;
    if (canary_size == sizeof value) {
      std::memcpy(&value, data + canary_offset, sizeof value);
    } else {
      for (uint64_t i = 0; i < canary_size; ++i) value = value << 8 | data[canary_offset + i];
    }
    return value;
  }

  // Starts reading these bytes from disk without waiting for them.
  void advise(uint64_t offset, uint64_t count) const;
  // Reads the kHugePageBytes from `offset` into one huge page, if the file system has those. That
  // takes a small part of the CPU time that hinted pages of 4 KiB do.
  void read_as_huge_page(uint64_t offset) const;
  // Waits for these bytes, and maps them all at once, which is cheaper than a fault for each few.
  void populate(uint64_t offset, uint64_t count) const;
};

// kScattered turns the kernel's read-ahead off, which would read a hundred times the row asked for.
enum class Access { kScattered, kDense };

// Gives null and sets errno if it fails. EIO means that the file's end cannot be read.
std::shared_ptr<const Mapping> map_file(int descriptor, uint64_t size, Access access);

}  // namespace torchshards
