// Files that are read explicitly, with pread() into a buffer, and never mapped.
#include <fcntl.h>

#include <optional>

#include "io/file.h"

namespace torchshards {
namespace {

// Each operation opens the file anew, so that many files do not use up the process's descriptors.
class PreadFile final : public File {
 public:
  PreadFile(std::string path, std::optional<FileIdentity> identity)
      : File(std::move(path), identity ? identity->size : UINT64_MAX, /*is_addressable=*/false),
        identity_(identity) {}

  void advise(uint64_t offset, uint64_t size, Advice& advice) const override {
    if (!advice.from_disk) return;
    posix_fadvise(OpenFile(name()).descriptor(), static_cast<off_t>(offset),
                  static_cast<off_t>(size), POSIX_FADV_WILLNEED);
  }

  View view(uint64_t offset, uint64_t size, const MakeBuffer* make_buffer) const override {
    if (!make_buffer) return {};
    const OpenFile file(name());
    uint8_t* buffer = is_plausible(file, offset, size) ? (*make_buffer)() : nullptr;
    const bool is_complete = buffer && file.read(offset, size, buffer);
    // This comes after the read, so that a change during the read is noticed too.
    if (identity_) file.check_unchanged(*identity_);
    return {is_complete ? buffer : nullptr};
  }

 private:
  // A damaged index could ask for a huge buffer. Asking for the file's size takes a system call, so
  // only ranges that could do harm are compared with it.
  static bool is_plausible(const OpenFile& file, uint64_t offset, uint64_t size) {
    if (size <= 1 << 24 && offset <= uint64_t{1} << 62) return true;
    const uint64_t file_size = file.size();
    return offset <= file_size && size <= file_size - offset;
  }

  const std::optional<FileIdentity> identity_;  // a growing file has none
};

}  // namespace

std::shared_ptr<File> make_pread_file(std::string path, FileIdentity identity) {
  return std::make_shared<PreadFile>(std::move(path), identity);
}

std::shared_ptr<File> make_growing_file(std::string path) {
  return std::make_shared<PreadFile>(std::move(path), std::nullopt);
}

}  // namespace torchshards
