// A read-only mapping of a whole file, which can tell whether the file has been cut short.
#pragma once

#include <cstring>
#include <memory>

#include "io/file_identity.h"

namespace torchshards {

struct Mapping {
  const uint8_t* data = nullptr;
  uint64_t size = 0;
  // A cut file gives SIGBUS only on whole lost pages; the rest of its last page reads as zeros.
  // So each read ends with a look at the file's last non-zero bytes, which any cut would take.
  uint64_t canary_offset = 0, canary_size = 0, canary = 0;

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
};

// kScattered turns the kernel's read-ahead off: it would read a hundred times the row asked for.
enum class Access { kScattered, kDense };

// Null, with errno set, if mmap refuses. EIO means that the file's end cannot be read.
std::shared_ptr<const Mapping> map_file(int descriptor, uint64_t size, Access access);

}  // namespace torchshards
