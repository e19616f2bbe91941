// SHA-256, for reader threads, which cannot call Python's hashlib.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace torchshards {

class Sha256 {
 public:
  void update(const uint8_t* data, size_t size);
  std::string finish();  // in lower-case hex

 private:
  void add_block();

  uint32_t state_[8] = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
                        0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};
  uint8_t block_[64] = {};
  uint64_t size_ = 0;
};

}  // namespace torchshards
