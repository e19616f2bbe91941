#include "tokens/zero_check.h"

#include "base/errors.h"
#include "base/sha256.h"

namespace torchshards {

// This takes no lock, because a fork could leave one held. Threads that get here at the same time
// each hash the file.
void ZeroCheck::confirm(const File& file, uint64_t offset) const {
  constexpr uint64_t kBytesAtOnce = 1 << 20;
  Sha256 digest;
  uint64_t done = 0;
  for (; done < file.size() && !is_damaged_; done += kBytesAtOnce) {
    if (is_trusted()) return;
    Reader reader;
    reader.advise(file, done, std::min(2 * kBytesAtOnce, file.size() - done));
    const uint64_t size = std::min(kBytesAtOnce, file.size() - done);
    reader.read(file, done, size, [&](const uint8_t* bytes) { digest.update(bytes, size); });
  }
  if (done >= file.size() && digest.finish() == sha256_) {
    if (!is_intact_.exchange(true)) *intact_bytes_ += file.size();
    return;
  }
  is_damaged_ = true;
  throw DataError(file.name() + ": has a run of zeros at byte " + std::to_string(offset) +
                  ", and its checksum is not the manifest's. Restore it, or prepare the corpus "
                  "again with force=True. `torchshards verify` checks the other files.");
}

}  // namespace torchshards
