// One file's tokens and document ends, addressed from 0 wherever they lie in the file.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "intervals.h"
#include "mapped_files.h"

namespace torchshards {

class Shard {
 public:
  // Run i is `run_tokens[i]` tokens of `width` bytes, starting at byte `run_offsets[i]`.
  // `ends`, which may be null, holds each document's exclusive end as a uint64 token position.
  Shard(std::shared_ptr<const File> file, uint32_t width, std::vector<uint64_t> run_offsets,
        const std::vector<uint64_t>& run_tokens, std::shared_ptr<const File> ends);

  Shard with_ends(std::shared_ptr<const File> ends) const;

  const std::string& name() const { return file_->name(); }
  uint32_t width() const { return width_; }
  uint64_t num_tokens() const { return run_starts_.back(); }
  bool has_index() const { return ends_ != nullptr; }
  uint64_t num_documents() const { return ends_ ? ends_->size() / 8 : 0; }

  // Calls visit(file, byte offset, token count) for each stretch of tokens [start, start + count).
  template <class Visit>
  void for_each_stretch(uint64_t start, uint64_t count, Visit&& visit) const {
    for (size_t run = interval_of(run_starts_, start); count > 0; ++run) {
      const uint64_t taken = std::min(count, run_starts_.at(run + 1) - start);
      if (taken) visit(*file_, run_offsets_[run] + (start - run_starts_[run]) * width_, taken);
      start += taken;
      count -= taken;
    }
  }

  // Writes the starts of documents [first, first + count], the last being the end of the others.
  void document_starts(Reader& reader, uint64_t first, uint64_t count, uint64_t* out) const;

  // The document that holds token `position`.
  uint64_t document_at(Reader& reader, uint64_t position) const;

  [[noreturn]] void throw_bad_index(uint64_t document) const;

 private:
  std::shared_ptr<const File> file_, ends_;
  uint32_t width_;
  std::vector<uint64_t> run_offsets_, run_starts_;
};

}  // namespace torchshards
