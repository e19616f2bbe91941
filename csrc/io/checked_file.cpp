#include "io/checked_file.h"

#include "base/crc32c.h"
#include "base/errors.h"
#include "base/intervals.h"
#include "base/sha256.h"
#include "io/reader.h"

namespace torchshards {
namespace {

// It takes no lock, because a fork could leave one held. Threads may make the same check twice.
class CheckedFile final : public File {
 public:
  CheckedFile(std::shared_ptr<const File> file, uint64_t size, FileChecks checks)
      : File(file->name(), size, file->is_addressable() && checks.blocks == Blocks::kAtTheEnds,
             file->reads()),
        file_(std::move(file)),
        checks_(std::move(checks)),
        intact_blocks_(checks_.blocks == Blocks::kOnce ? blocks_of({0, size}).count / 64 + 1 : 0) {}

  void advise(uint64_t offset, uint64_t size, Advice& advice) const override {
    for_each_needed({offset, size}, [&](const File& file, Range bytes) {
      file.advise(bytes.start, bytes.count, advice);
    });
  }

  void load(uint64_t offset, uint64_t size) const override {
    for_each_needed({offset, size},
                    [](const File& file, Range bytes) { file.load(bytes.start, bytes.count); });
    check_first_use();
  }

  View view(uint64_t offset, uint64_t size, const MakeBuffer* make_buffer) const override {
    check_first_use();
    const Range blocks = blocks_of({offset, size});
    if (checks_.blocks == Blocks::kAtTheEnds || are_known_intact(blocks)) {
      return file_->view(offset, size, make_buffer);
    }
    if (file_->is_addressable()) {
      check_blocks(blocks, [](const uint8_t*) {});
      return file_->view(offset, size, make_buffer);
    }
    if (!make_buffer) return {};
    uint8_t* buffer = (*make_buffer)();
    check_blocks(blocks, [&](const uint8_t* bytes) {
      std::memcpy(buffer, bytes + offset % kChecksumBlockBytes, size);
    });
    return {buffer};
  }

  void invalidate() const override {
    was_used_ = false;
    file_->invalidate();
    if (checks_.table) checks_.table->invalidate();
  }

 private:
  using Blocks = FileChecks::Blocks;

  static Range blocks_of(Range bytes) {
    const uint64_t first = bytes.start / kChecksumBlockBytes;
    return {first, bytes.count ? (bytes.end() - 1) / kChecksumBlockBytes + 1 - first : 0};
  }

  Range bytes_of(Range blocks) const {
    const uint64_t start = blocks.start * kChecksumBlockBytes;
    return {start, std::min(blocks.count * kChecksumBlockBytes, size() - start)};
  }

  Range entries_of(Range blocks) const {
    return {checks_.table_offset + blocks.start * 4, blocks.count * 4};
  }

  template <class Visit>
  void for_each_needed(Range bytes, Visit&& visit) const {
    if (checks_.blocks == Blocks::kAtTheEnds) return visit(*file_, bytes);
    visit(*file_, bytes_of(blocks_of(bytes)));
    visit(*checks_.table, entries_of(blocks_of(bytes)));
  }

  bool are_known_intact(Range blocks) const {
    if (intact_blocks_.empty()) return blocks.count == 0;
    for (uint64_t block = blocks.start; block < blocks.end(); ++block) {
      const uint64_t bits = intact_blocks_[block / 64].load(std::memory_order_relaxed);
      if (!(bits >> block % 64 & 1)) return false;
    }
    return true;
  }

  // It also calls use(the blocks' bytes), so that they need not be read twice.
  template <class Use>
  void check_blocks(Range blocks, Use&& use) const {
    const Range entries = entries_of(blocks), bytes = bytes_of(blocks);
    std::vector<uint32_t> stored(blocks.count);
    Reader::read_once(*checks_.table, entries.start, entries.count, [&](const uint8_t* from) {
      std::memcpy(stored.data(), from, entries.count);
    });
    uint64_t intact = 0;
    Reader::read_once(*file_, bytes.start, bytes.count, [&](const uint8_t* from) {
      for (; intact < blocks.count; ++intact) {
        const uint64_t count = bytes_of({blocks.start + intact, 1}).count;
        if (crc32c(from + intact * kChecksumBlockBytes, count, 0) != stored[intact]) return;
      }
      use(from);
    });
    if (intact < blocks.count) {
      throw_damaged("the block at byte " +
                    std::to_string(bytes.start + intact * kChecksumBlockBytes) +
                    " does not match its checksum in " + checks_.table->name());
    }
    for (uint64_t block = blocks.start; block < blocks.end() && !intact_blocks_.empty(); ++block) {
      intact_blocks_[block / 64].fetch_or(uint64_t{1} << block % 64, std::memory_order_relaxed);
    }
  }

  void check_first_use() const {
    if (was_used_.load(std::memory_order_relaxed) || size() == 0) return;
    if (!checks_.sha256.empty()) {
      Sha256 digest;
      file_->load(0, size());
      Reader::read_once(*file_, 0, size(),
                        [&](const uint8_t* bytes) { digest.update(bytes, size()); });
      if (digest.finish() != checks_.sha256) throw_damaged("its checksum is not the manifest's");
    } else if (checks_.table) {
      for (const uint64_t at : {uint64_t{0}, size() - 1}) {
        check_blocks(blocks_of({at, 1}), [](const uint8_t*) {});
      }
    }
    was_used_ = true;
  }

  [[noreturn]] void throw_damaged(const std::string& cause) const {
    file_->forget_content();
    if (checks_.table) checks_.table->forget_content();
    invalidate();
    throw DataError(name() + ": " + cause + ". " + checks_.way_out);
  }

  const std::shared_ptr<const File> file_;
  const FileChecks checks_;
  mutable std::vector<std::atomic<uint64_t>> intact_blocks_;  // a bit for each, with kOnce
  mutable std::atomic<bool> was_used_{false};
};

}  // namespace

std::shared_ptr<File> make_checked_file(std::shared_ptr<const File> file, uint64_t size,
                                        FileChecks checks) {
  require(file && size <= file->size(), "a checked file must lie within a file");
  const uint64_t table_bytes = (size + kChecksumBlockBytes - 1) / kChecksumBlockBytes * 4;
  require(checks.table ? checks.table_offset <= checks.table->size() &&
                             table_bytes <= checks.table->size() - checks.table_offset
                       : checks.blocks == FileChecks::Blocks::kAtTheEnds,
          "each block needs a checksum");
  return std::make_shared<CheckedFile>(std::move(file), size, std::move(checks));
}

}  // namespace torchshards
