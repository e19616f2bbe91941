// Files that are read with pread() into a buffer, and never mapped.
#include <chrono>

#include "io/file.h"

namespace torchshards {
namespace {

class UnmappedFile final : public File {
 public:
  explicit UnmappedFile(std::shared_ptr<const KnownFile> file)
      : File(file->path(), file->size(), /*is_addressable=*/false, Reads::kUnmapped),
        file_(std::move(file)) {}

  void advise(uint64_t offset, uint64_t size, Advice& advice) const override {
    if (advice.from_disk) file_->open()->hint(offset, size);
  }

  void load(uint64_t offset, uint64_t size) const override {
    const auto opened = file_->open();
    opened->load(offset, size);
    file_->check(*opened);
  }

  View view(uint64_t offset, uint64_t size, const MakeBuffer* make_buffer) const override {
    // Far longer than a copy from the page cache takes.
    const std::chrono::nanoseconds patience(200'000 + size);
    if (!make_buffer) return {};
    const auto began = std::chrono::steady_clock::now();
    const auto opened = file_->open();
    uint8_t* buffer = (*make_buffer)();
    bool is_complete = false;
    try {
      is_complete = opened->read(offset, size, buffer);
      file_->check(*opened);  // This comes last, so that a change during the read is noticed too.
    } catch (...) {
      invalidate();
      throw;
    }
    uncached_reads() += std::chrono::steady_clock::now() - began > patience;
    return {is_complete ? buffer : nullptr};
  }

  void invalidate() const override { file_->close(); }
  void forget_content() const override { file_->forget(); }

 private:
  const std::shared_ptr<const KnownFile> file_;
};

// Each operation opens the file anew, so that it sees what other machines have appended.
class GrowingFile final : public File {
 public:
  explicit GrowingFile(std::string path)
      : File(std::move(path), UINT64_MAX, /*is_addressable=*/false) {}

  void advise(uint64_t offset, uint64_t size, Advice& advice) const override {
    if (!advice.from_disk) return;
    const OpenFile file(name());
    if (is_plausible(file, offset, size)) file.hint(offset, size);
  }

  View view(uint64_t offset, uint64_t size, const MakeBuffer* make_buffer) const override {
    if (!make_buffer) return {};
    const OpenFile file(name());
    uint8_t* buffer = is_plausible(file, offset, size) ? (*make_buffer)() : nullptr;
    return {buffer && file.read(offset, size, buffer) ? buffer : nullptr};
  }

 private:
  // A damaged index could ask for a huge buffer. Asking for the file's size takes a system call, so
  // only ranges that could do harm are compared with it.
  static bool is_plausible(const OpenFile& file, uint64_t offset, uint64_t size) {
    if (size <= 1 << 24 && offset <= uint64_t{1} << 62) return true;
    const uint64_t file_size = file.size();
    return offset <= file_size && size <= file_size - offset;
  }
};

}  // namespace

uint64_t& uncached_reads() {
  thread_local uint64_t count = 0;
  return count;
}

std::shared_ptr<File> make_unmapped_file(std::shared_ptr<const KnownFile> file) {
  return std::make_shared<UnmappedFile>(std::move(file));
}

std::shared_ptr<File> make_growing_file(std::string path) {
  return std::make_shared<GrowingFile>(std::move(path));
}

}  // namespace torchshards
