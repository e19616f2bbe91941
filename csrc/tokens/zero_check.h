// An interrupted copy, a sparse download or a crash leaves a file of the right size with zeros in
// it, and 0 is a valid id. Hashing every shard before it is used would read the whole corpus. So
// reads look for runs of zeros, and only a shard that has one is compared with its checksum.
#pragma once

#include <algorithm>
#include <atomic>

#include "io/reader.h"

namespace torchshards {

class ZeroCheck {
 public:
  static constexpr uint64_t kRunBytes = 32;
  // The total size of a corpus's shards that held runs of zeros but matched their checksums.
  using Tally = std::shared_ptr<std::atomic<uint64_t>>;

  ZeroCheck(std::string sha256, Tally intact_bytes)
      : sha256_(std::move(sha256)), intact_bytes_(std::move(intact_bytes)) {}

  // Whether found(offset) is true for any of a few tokens in `size` bytes: the first, the last,
  // and some between them, less than a page apart. Damage comes in whole disk sectors, so closer
  // probes would only slow short rows down.
  template <class Found>
  static bool any_probe(uint64_t size, uint32_t token_width, Found&& found) {
    const uint64_t stride = std::clamp<uint64_t>(size / 32 * 8, 512, 2048);
    for (uint64_t offset = 0; offset < size; offset += stride) {
      if (found(offset)) return true;
    }
    return size > 0 && found(size - token_width);
  }

  // Whether `at` lies in a run of zeros. Only the bytes from `begin` to `end` may be read.
  static bool is_in_run(const uint8_t* at, const uint8_t* begin, const uint8_t* end) {
    if (__builtin_expect(*at != 0, true)) return false;
    const uint8_t *first = at, *last = at;
    while (last < end && *last == 0 && uint64_t(last - first) < kRunBytes) ++last;
    while (first > begin && first[-1] == 0 && uint64_t(last - first) < kRunBytes) --first;
    return uint64_t(last - first) == kRunBytes;
  }

  // Some corpora were padded with zeros on purpose, and every rank would then hash every shard.
  // So a corpus is trusted once enough of it has matched its checksums.
  bool is_trusted() const {
    return is_intact_.load(std::memory_order_relaxed) ||
           intact_bytes_->load(std::memory_order_relaxed) >= kIntactBytesToTrust;
  }

  // Hashes the file, which has a run of zeros at `offset`, and throws if it is damaged.
  void confirm(const File& file, uint64_t offset) const;

 private:
  static constexpr uint64_t kIntactBytesToTrust = 256 << 20;

  std::string sha256_;
  Tally intact_bytes_;
  mutable std::atomic<bool> is_intact_{false}, is_damaged_{false};
};

}  // namespace torchshards
